use super::{TraceError, TracePoint};

fn parse(text: &str) -> Result<Vec<TracePoint>, TraceError> {
    super::parse(text).map(|trace| trace.points)
}

#[test]
fn a_dashboards_units_are_read_and_its_gaps_are_left_out() {
    let rows = "1000,,1 MiB\n2000,0.41 cores,1.5 GiB\n3000,undefined,1 B\n4000,410 m,512 MB\n5000,1,NaN";
    let trace = super::parse(&format!("\"Time\",\"cpu_cores\",\"memory_bytes\"\n{rows}")).unwrap();
    let usage = Vec::from_iter(trace.points.iter().map(|it| (it.usage.cpu, it.usage.memory)));
    assert_eq!((usage, trace.gaps), (vec![(410, 3 << 29), (410, 512_000_000)], vec![2, 4, 6]));
}

#[test]
fn several_pods_are_never_mixed_into_one_trace() {
    let rows = |column: &str, names: [&str; 2], offset: f64| {
        let row = |at: u32| {
            format!(
                "{},{},1,1\n",
                1.8e9 + f64::from(at / 2 * 600) + f64::from(at % 2) * offset,
                names[at as usize % 2]
            )
        };
        parse(&format!("time,{column},cpu_cores,memory_bytes\n{}", String::from_iter((0..40).map(row))))
    };
    for (column, names, offset, cause) in [
        ("Pod name", ["a", "b"], 300.0, "line 3: the column Pod name changes from \"a\" to \"b\""),
        ("k8s.container.name", ["a", "b"], 300.0, "changes from"),
        ("whatever", ["web-0", "web-1"], 300.0, "changes from"),
        ("remark", ["", ""], 0.04, "line 3: rows come in bursts"),
    ] {
        assert!(rows(column, names, offset).unwrap_err().to_string().contains(cause), "{column}");
    }
    let in_order = |seconds: Vec<u32>| {
        parse(&format!(
            "time,cpu_cores,memory_bytes\n{}",
            String::from_iter(seconds.iter().map(|it| format!("{it},1,1\n")))
        ))
    };
    let series = |from: u32| (from..from + 6000).step_by(300);
    assert!(
        in_order(series(0).chain(series(7)).collect())
            .unwrap_err()
            .to_string()
            .starts_with("line 22: time goes back")
    );
    assert!(
        in_order(series(6000).chain(series(0)).collect()).is_ok()
            && in_order(series(0).rev().collect()).is_ok()
    );
    assert!(rows("pod", ["a", "a"], 300.0).is_ok() && rows("restarts", ["1", "2"], 300.0).is_ok());
}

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
        ("1.76792E+12,1,1", "line 3: timestamp: \"1.76792E+12\" has lost digits"),
        ("1,0,5,1", "line 3: has more fields than the header"),
        ("1,1,1\n\n2,lots,1", "line 5: cpu_cores: \"lots\" is not a number"),
        ("1,1,-1", "line 3: memory_bytes: \"-1\" is negative"),
        ("1,1", "line 3: memory_bytes: is missing"),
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
