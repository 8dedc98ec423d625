BEGIN TRANSACTION;
CREATE TABLE resources (
        position INTEGER PRIMARY KEY,  -- The order of creation.
        key      TEXT NOT NULL UNIQUE,
        body     TEXT NOT NULL,        -- JSON: record, steps, needs and origin.
        state    TEXT NOT NULL,
        plan     INTEGER,
        problem  TEXT,
        previous TEXT                  -- The body that an unfinished update replaces.
    );
INSERT INTO "resources" VALUES(1,'slice/a','{"record": {"name": "a", "card": "pci_0000_01_00_0", "parent": null, "grant": {"share": 285, "memory": 20937965568, "via": "mig", "enforced_by": "card", "template": "2g.20gb", "uses": {"memory slice 4": 1, "memory slice 5": 1, "2g.20gb": 1}, "seat": "14:4", "details": {"profile": 14, "start": 4}, "asked": {"name": "a", "card": null, "parent": null, "share": 250, "memory": null, "via": null, "match": null, "template": null, "nic": null, "priority": "normal", "ceiling": null, "policy": null}, "priority": "normal", "ceiling": null, "policy": null}, "attachment": {"kind": "devices", "path": "/var/run/cdi/vnpu-LAYOUT_ID-a.json", "cdi_name": "vnpu.local/slice-LAYOUT_ID=a", "functions": []}, "owner": null, "lent": false, "identity": "10de:2330 behind pci0000:00"}, "steps": [{"action": "nvidia.mig", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "10de:2330 behind pci0000:00", "profile": 14, "start": 4}}, {"action": "nvidia.cdi", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "10de:2330 behind pci0000:00", "path": "/var/run/cdi/vnpu-LAYOUT_ID-a.json", "folder": "/run/vnpu/LAYOUT_ID/slices/a", "cdi_name": "vnpu.local/slice-LAYOUT_ID=a", "required": false, "profile": 14, "start": 4}}], "needs": ["card/pci_0000_01_00_0"], "origin": null}','ready',NULL,NULL,NULL);
CREATE TABLE started_steps (
        key      TEXT NOT NULL REFERENCES resources (key) ON DELETE CASCADE,
        number   INTEGER NOT NULL,
        replaced TEXT NOT NULL,        -- JSON: what the step found, for its undo.
        PRIMARY KEY (key, number)
    );
INSERT INTO "started_steps" VALUES('slice/a',0,'null');
INSERT INTO "started_steps" VALUES('slice/a',1,'null');
COMMIT;
PRAGMA user_version = 2;
