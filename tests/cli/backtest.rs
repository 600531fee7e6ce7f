use std::io::Write;

use super::*;

/// Three days of a steady 500m and 1Gi, every minute.
fn steady() -> String {
    let rows = (0..3 * 1440).map(|minute| format!("{},0.500,1073741824\n", 1_704_100_620 + 60 * minute));
    format!("timestamp,cpu_cores,memory_bytes\n{}", rows.collect::<String>())
}

#[test]
fn a_folder_is_scored_by_each_model_and_a_faulty_file_stops_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(steady().as_bytes()).unwrap();
    fs::write(folder.path().join("web.csv.gz"), gzip.finish().unwrap()).unwrap();
    fs::write(folder.path().join("bad.csv"), "timestamp,cpu_cores,memory_bytes\n1,lots,1").unwrap();
    fs::write(folder.path().join("README.md"), "not a trace").unwrap();

    let outcome = plimsoll(&["backtest", "-o", "json", folder.path().to_str().unwrap()]);
    assert!(outcome.code == 2 && outcome.stderr.contains("bad.csv: line 2: cpu_cores"), "{}", outcome.stderr);
    let scores = &serde_json::from_str::<Value>(&outcome.stdout).unwrap()["traces"];
    for (at, model, request) in [(0, "classic", 587.0), (1, "adaptive", 522.0)] {
        assert_eq!([&scores[at]["name"], &scores[at]["model"]], ["web", model]);
        assert!((scores[at]["cpuSlack"].as_f64().unwrap() - (1.0 - 500.0 / request)).abs() < 1e-9);
        assert_eq!([&scores[at]["samples"], &scores[at]["days"], &scores[at]["resizes"]], [2880, 2, 0]);
    }
}

#[test]
fn under_an_hpa_a_service_with_quiet_nights_requests_less_and_never_reaches_its_maximum() {
    let row = |at: u32| format!("{},{},1\n", 1_704_067_200 + 300 * at, if at % 288 < 96 { 3.0 } else { 0.6 });
    let trace = format!("timestamp,cpu_cores,memory_bytes\n{}", (0..4 * 288).map(row).collect::<String>());
    let outcome = with_file(&["backtest", "-o", "json", "--hpa", "min=4, max=20, target=70%, cpu=1"], &trace);
    let score = &serde_json::from_str::<Value>(&outcome.stdout).unwrap()["traces"][0];
    let [written, sized] = ["written", "sized"].map(|run| score[run]["coreHours"].as_f64().unwrap());
    assert!((287.0..288.0).contains(&written) && sized < 0.7 * written, "{score}");
    assert_eq!(score["sized"]["hoursAtMaxReplicas"], 0.0);

    let outcome = with_file(&["backtest", "--hpa", "min=4,max=20,cpu=1"], &trace);
    assert!(
        outcome.code == 2 && outcome.stderr.contains("target must be a whole number"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn emit_writes_the_recommendation_after_each_sample_and_never_over_its_input() {
    let folder = tempfile::tempdir().unwrap();
    let [input, out, own] =
        ["web.csv", "out", ""].map(|it| folder.path().join(it).to_str().unwrap().to_owned());
    fs::write(&input, steady()).unwrap();
    assert_eq!(plimsoll(&["backtest", &input, "--model", "classic", "--emit", &out]).code, 0);
    let emitted = fs::read_to_string(format!("{out}/web.csv")).unwrap();
    let lines: Vec<_> = emitted.lines().collect();
    assert_eq!(
        (lines.len(), lines[0]),
        (4321, "timestamp,target_cpu,target_mem,lower_cpu,lower_mem,upper_cpu,upper_mem")
    );
    assert_eq!(lines[1441], "1704187020,587,1238659775,585,1236186166,1174,2477319550");

    let refused = plimsoll(&["backtest", &input, "--emit", &own]);
    assert!(refused.code == 2 && refused.stderr.contains("would overwrite"), "{}", refused.stderr);
    assert_eq!(fs::read_to_string(&input).unwrap(), steady());
}
