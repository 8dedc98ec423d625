BEGIN TRANSACTION;
CREATE TABLE tasks (
    id          INTEGER PRIMARY KEY AUTOINCREMENT,  -- Never used again, since slices and folders are named for it.
    name        TEXT,           -- NULL is task-ID.
    request     TEXT NOT NULL,  -- JSON.
    environment TEXT,           -- JSON. It may hold secrets, so it goes when the task ends.
    submitted   REAL NOT NULL,
    state       TEXT NOT NULL,
    started     REAL,
    ended       REAL,
    slices      TEXT NOT NULL DEFAULT '[]',
    exit_code   INTEGER,
    reason      TEXT,
    overtaken   REAL,
    grace       REAL
);
INSERT INTO "tasks" VALUES(1,NULL,'{"needs": [{"share": null, "memory": null, "card": null, "template": "half", "label": ""}], "command": ["false"], "name": "", "owner": "alice", "priority": 0, "strategy": null, "separate_cards": false, "directory": "/", "env": {}, "image": null, "volumes": [], "network": null}',NULL,10.0,'failed',20.0,30.0,'[{"label": "0", "name": "task-1-0", "card": "npu0", "share": 500, "memory": 536870912}]',3,'It exited with status 3.',NULL,NULL);
INSERT INTO "tasks" VALUES(2,'web','{"needs": [{"share": 250, "memory": 268435456, "card": "npu0", "template": null, "label": "detect"}], "command": [], "name": "web", "owner": "bob", "priority": 0, "strategy": null, "separate_cards": false, "directory": "/", "env": {}, "image": {"kind": "name", "source": "app"}, "volumes": [{"source": "/a", "target": "/b", "read_only": false}], "network": "host"}','{}',40.0,'running',41.0,NULL,'[{"label": "detect", "name": "task-2-detect", "card": "npu0", "share": 250, "memory": 268435456}]',NULL,NULL,NULL,10.0);
INSERT INTO "tasks" VALUES(3,'train','{"needs": [{"share": 1000, "memory": null, "card": null, "template": null, "label": ""}, {"share": 1000, "memory": null, "card": null, "template": null, "label": ""}], "command": ["python3", "train.py"], "name": "train", "owner": "alice", "priority": 5, "strategy": "spread", "separate_cards": true, "directory": "/srv", "env": {}, "image": null, "volumes": [], "network": null}','{"PATH": "/usr/bin"}',50.0,'waiting',NULL,NULL,'[]',NULL,'It needs 2 separate cards, and finds room only on npu1.',60.0,NULL);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasks',3);
COMMIT;
PRAGMA user_version = 1;
