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
INSERT INTO "resources" VALUES(1,'setup/vfs-0000:01:00.0','{"record": {"name": "vfs-0000:01:00.0", "card": "pci_0000_01_00_0", "value": "4", "automatic": false}, "steps": [{"action": "sriov.count", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "10de:2330 behind pci0000:00", "count": 4, "probe": true}}], "needs": [], "origin": null}','ready',NULL,NULL,NULL);
INSERT INTO "resources" VALUES(2,'slice/a','{"record": {"name": "a", "card": "pci_0000_01_00_0", "parent": null, "grant": {"share": 250, "memory": 21474836480, "via": "vgpu", "enforced_by": "vendor driver", "template": "H100-20C", "uses": {"VFs": 1}, "seat": "0000:01:01.0", "details": {"type": 11, "vfs": 4}, "asked": {"name": "a", "card": null, "parent": null, "share": 250, "memory": null, "via": null, "match": null, "template": null, "nic": null, "priority": "normal", "ceiling": null, "policy": null}, "priority": "normal", "ceiling": null, "policy": null}, "attachment": {"kind": "pci", "path": "0000:01:01.0", "cdi_name": null, "functions": ["0000:01:01.0"]}, "owner": null, "lent": false, "identity": "10de:2330 behind pci0000:00"}, "steps": [{"action": "nvidia.vgpu", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "10de:2330 behind pci0000:00", "vf": "0000:01:01.0", "type": 11}}], "needs": ["card/pci_0000_01_00_0", "setup/vfs-0000:01:00.0"], "origin": null}','ready',NULL,NULL,NULL);
CREATE TABLE started_steps (
        key      TEXT NOT NULL REFERENCES resources (key) ON DELETE CASCADE,
        number   INTEGER NOT NULL,
        replaced TEXT NOT NULL,        -- JSON: what the step found, for its undo.
        PRIMARY KEY (key, number)
    );
INSERT INTO "started_steps" VALUES('setup/vfs-0000:01:00.0',0,'{"count": 0, "probe": null}');
INSERT INTO "started_steps" VALUES('slice/a',0,'null');
COMMIT;
PRAGMA user_version = 2;
