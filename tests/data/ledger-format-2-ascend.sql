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
INSERT INTO "resources" VALUES(1,'setup/host-mode','{"record": {"name": "host-mode", "card": null, "value": "container", "automatic": true}, "steps": [{"action": "ascend.mode", "args": {"mode": "container"}}], "needs": [], "origin": null}','ready',NULL,NULL,NULL);
INSERT INTO "resources" VALUES(2,'slice/a','{"record": {"name": "a", "card": "pci_0000_01_00_0", "parent": null, "grant": {"share": 250, "memory": 6442450944, "via": "vnpu", "enforced_by": "vendor driver", "template": "vir02", "uses": {"AICORE": 2, "Memory": 6, "AICPU": 2, "VPC": 3, "VENC": 1, "JPEGD": 4, "VDEC": 3, "JPEGE": 2}, "seat": "132", "details": {"place": 0, "template": "vir02"}, "asked": {"name": "a", "card": null, "parent": null, "share": 250, "memory": null, "via": null, "match": null, "template": null, "nic": null, "priority": "normal", "ceiling": null, "policy": null}, "priority": "normal", "ceiling": null, "policy": null}, "attachment": {"kind": "devices", "path": "/var/run/cdi/vnpu-LAYOUT_ID-a.json", "cdi_name": "vnpu.local/slice-LAYOUT_ID=a", "functions": []}, "owner": null, "lent": false, "identity": "19e5:d500 behind pci0000:00"}, "steps": [{"action": "ascend.vnpu", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "19e5:d500 behind pci0000:00", "place": 0, "template": "vir02", "id": 132}}, {"action": "ascend.cdi", "args": {"sysfs": "ROOT_FOLDER/sys", "card": "0000:01:00.0", "identity": "19e5:d500 behind pci0000:00", "path": "/var/run/cdi/vnpu-LAYOUT_ID-a.json", "folder": "/run/vnpu/LAYOUT_ID/slices/a", "cdi_name": "vnpu.local/slice-LAYOUT_ID=a", "required": false, "id": 132}}], "needs": ["card/pci_0000_01_00_0", "setup/host-mode"], "origin": null}','ready',NULL,NULL,NULL);
CREATE TABLE started_steps (
        key      TEXT NOT NULL REFERENCES resources (key) ON DELETE CASCADE,
        number   INTEGER NOT NULL,
        replaced TEXT NOT NULL,        -- JSON: what the step found, for its undo.
        PRIMARY KEY (key, number)
    );
INSERT INTO "started_steps" VALUES('setup/host-mode',0,'"container"');
INSERT INTO "started_steps" VALUES('slice/a',0,'null');
INSERT INTO "started_steps" VALUES('slice/a',1,'null');
COMMIT;
PRAGMA user_version = 2;
