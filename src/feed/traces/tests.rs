use super::parse;

#[test]
fn every_supported_csv_dialect_gives_the_same_points() {
    let clean =
        parse("timestamp,cpu_cores,memory_bytes\n1768437000,0.5,1048576\n1768483800,1.25,2097152\n").unwrap();
    assert_eq!(
        (clean[1].time.as_second(), clean[1].usage.cpu, clean[1].usage.memory),
        (1_768_483_800, 1250, 2 << 20)
    );
    for saved in [
        "sep=;\r\nUsage of web\r\n\r\nTimestamp;CPU Cores;Memory (bytes)\r\n15.01.2026 00:30;0,5;1.048.576\r\n15.01.2026 13:30;1,250;2.097.152\r\n;;\r\n",
        "memory_MiB\tpod\tcpu_millicores\ttime\r2\tweb\t1250\t1768483800000\r1\tweb\t500\t1768437000000\r",
        "TIMESTAMP, CPU_CORES, MEMORY_BYTES\n1/15/2026 12:30:00 AM, 5e-1,\"1,048,576\"\n1/15/2026 1:30:00 PM, 1.250, 2097152.0\n",
        "time,cpu_millicores,memory_bytes\n1768437000,500.125,1048576\n1768483800,\"1250\",2097152\nTotal,1750,3145728",
        "time|cpu_cores|memory_bytes\n2026-01-15T01:30:00+01:00|500m|1Mi\n# a comment\n15 Jan 2026 13:30 UTC|1.25|2Mi\n2026-01-15 13:30|1.25|2Mi",
        "timestamp,cpu_cores,memory_bytes\n15/01/26 00:30,\"0,5\",1 048 576\n15/01/26 13:30,\"1,250\",2 097 152\n",
    ] {
        assert_eq!(parse(saved).unwrap(), clean, "{saved}");
    }
}

#[test]
fn ambiguous_or_invalid_input_is_rejected_with_its_line_number() {
    for (rows, cause) in [
        (
            "01/02/2026 10:00,1,1",
            "line 3: timestamp: \"01/02/2026 10:00\" may have the day or the month first",
        ),
        ("46037.02,1,1", "line 3: timestamp: \"46037.02\" may be a spreadsheet's day number"),
        ("1,\"1,250\",1", "line 3: cpu_cores: \"1,250\" may have decimals or thousands"),
        ("1,0,5,1", "line 3: has more fields than the header"),
        ("1,1,1\n\n2,NaN,1", "line 5: cpu_cores: \"NaN\" is not a number"),
        ("1,1,-1", "line 3: memory_bytes: \"-1\" is negative"),
        ("1,1", "line 3: memory_bytes: is empty"),
        ("1,1,1\n1,2,1", "line 4: has the same time as line 3"),
        ("", "has no row below its header"),
    ] {
        let problem =
            parse(&format!("title\ntimestamp,cpu_cores,memory_bytes\n{rows}")).unwrap_err().to_string();
        assert!(problem.starts_with(cause), "{problem}");
    }
    assert_eq!(parse("time,cpu_millicores,memory_bytes\n1,250.125,1").unwrap()[0].usage.cpu, 250);
    assert!(
        parse("time,cpu,memory\n1,1,1")
            .unwrap_err()
            .to_string()
            .starts_with("line 1: no column gives CPU with its unit")
    );
}
