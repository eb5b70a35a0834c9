{
  "format": "overlane-profile", "version": 1, "device": "Sample GPU", "dropped_runs": 2,
  "programs": [
    { "graph": "filter", "arena_bytes": 4194304, "segments": [[]],
      "ops": [
        {"name": "upload x", "source": "src/main.rs:10", "kind": "upload", "lane": 1, "segment": 0, "bytes": 2097152},
        {"name": "blur", "source": "src/main.rs:12", "kind": "compute", "lane": 0, "segment": 0, "waits": [[0, "dependency"]]},
        {"name": "download y", "kind": "download", "lane": 2, "segment": 0, "bytes": 2097152, "waits": [[1, "dependency"]]}
      ],
      "buffers": [
        {"name": "x", "offset": 0, "bytes": 2097152, "ops": [0, 1]},
        {"name": "y", "offset": 2097152, "bytes": 2097152, "ops": [1, 2]}
      ] },
    { "graph": "score", "arena_bytes": 2097152, "segments": [[], [0], [1], [2]],
      "ops": [
        {"name": "decode", "kind": "host_task", "segment": 0},
        {"name": "clear", "kind": "device_copy", "lane": 0, "segment": 1, "bytes": 1048576},
        {"name": "upload z", "kind": "upload", "lane": 1, "segment": 1, "bytes": 2097152, "waits": [[0, "dependency"], [1, "arena_reuse"]]},
        {"name": "reduce", "kind": "compute", "lane": 0, "segment": 1, "waits": [[1, "busy_lane"], [2, "dependency"]]},
        {"name": "barrier", "kind": "sync", "lane": 0, "segment": 2, "waits": [[3, "dependency"]]},
        {"name": "keep z", "kind": "download", "segment": 3, "hidden": true}
      ],
      "buffers": [
        {"name": "scratch", "offset": 0, "bytes": 1048576, "ops": [1], "from_start": true},
        {"name": "z", "offset": 0, "bytes": 2097152, "ops": [2, 3], "to_end": true}
      ] }
  ],
  "runs": [
    { "program": 0, "mode": "streams", "arena": 0,
      "ops": [[1015, 1065], [1068, 1250], [1253, 1303]],
      "host": {"called": 1000, "submitted": [[1004, 1032]], "seen": 1310, "woke": 1322} },
    { "program": 0, "mode": "replay", "arena": 1,
      "ops": [[1066, 1116], [1251, 1440], [1443, 1470]], "bytes": [[2, 1048576]],
      "host": {"called": 1040, "submitted": [[1042, 1050]], "seen": 1478, "woke": 1490} },
    { "program": 1, "mode": "streams", "arena": 0,
      "ops": [[1335, 1440], [1455, 1475], [1477, 1527], [1530, 1680], [1692, 1692], null],
      "host": {"called": 1330, "submitted": [[1331, 1333], [1446, 1470], [1686, 1690], null], "seen": 1700} }
  ]
}
