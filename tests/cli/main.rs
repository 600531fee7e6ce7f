//! The commands that need no cluster, through the real binary.

mod backtest;
mod explain;
mod export;
mod forecast;
mod import;
mod manual;
mod spare_room;

use std::{fs, net::TcpListener, path::Path, process::Command};

use serde_json::{Value, json};

const EXAMPLE: &str = "config/example-cluster.yaml";

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn plimsoll(arguments: &[&str]) -> Outcome {
    run(Path::new(env!("CARGO_BIN_EXE_plimsoll")), &[], arguments)
}

fn run(program: &Path, variables: &[(&str, &str)], arguments: &[&str]) -> Outcome {
    let (home, mut command) = (tempfile::tempdir().unwrap(), Command::new(program));
    let output = command
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .env_clear()
        .env("HOME", home.path())
        .envs(variables.iter().copied())
        .args(arguments)
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Outcome { code: output.status.code().unwrap(), stdout, stderr }
}

/// Runs with the path of a file that holds `content` as the last argument.
fn with_file(arguments: &[&str], content: &str) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, content).unwrap();
    plimsoll(&[arguments, &[file.path().to_str().unwrap()]].concat())
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn the_example_cluster_gives_the_plan_that_the_manual_shows() {
    let table = plimsoll(&["plan", "-f", EXAMPLE]);
    assert_eq!((table.code, &*table.stderr), (0, ""));
    assert!(read("docs/plan.md").contains(&table.stdout), "docs/plan.md should show:\n{}", table.stdout);
    assert_eq!(plimsoll(&["plan", "-f", "config"]).stdout, table.stdout, "a folder may hold other YAML too");

    let plan: Value = serde_json::from_str(&plimsoll(&["plan", "-f", EXAMPLE, "-o", "json"]).stdout).unwrap();
    assert_eq!(
        plan["scaleUps"],
        json!([{"group": "MachineDeployment/default/workers", "from": 0, "to": 2, "max": 5}])
    );
    assert_eq!(
        serde_yaml::from_str::<Value>(&plimsoll(&["plan", "-f", EXAMPLE, "-o", "yaml"]).stdout).unwrap(),
        plan
    );
}

#[test]
fn a_plan_fits_a_narrow_terminal_has_no_colour_in_a_pipe_and_heeds_namespace_filters() {
    let program = Path::new(env!("CARGO_BIN_EXE_plimsoll"));
    let narrow = run(program, &[("COLUMNS", "60"), ("CLICOLOR_FORCE", "1")], &["plan", "-f", EXAMPLE]).stdout;
    assert!(narrow.lines().all(|line| line.len() <= 60) && !narrow.contains('\u{1b}'), "{narrow}");
    for (filter, is_shown) in
        [("-n=default,shop", true), ("-n=shop", false), ("--exclude-namespace=default", false)]
    {
        let plan = plimsoll(&["plan", "-f", EXAMPLE, filter]).stdout;
        assert_eq!([plan.contains("hamster"), plan.contains("whale")], [is_shown; 2], "{filter}");
    }
}

#[test]
fn a_vpa_that_is_off_still_proposes_and_the_totals_count_every_pod() {
    let off = read(EXAMPLE).replace("updateMode: Recreate", "updateMode: Off").replace("cpu: 100m", "cpu: 2");
    let plan: Value = serde_json::from_str(&with_file(&["plan", "-o", "json", "-f"], &off).stdout).unwrap();
    assert_eq!(plan["workloads"][0]["sizes"][1]["proposed"], json!({"request": "250Mi", "limit": "500Mi"}));
    assert_eq!(
        plan["totals"]["cpuMillicores"],
        json!({"current": 4000, "proposed": 1174, "reclaimed": 2826, "needed": 0})
    );
    assert_eq!(plan["totals"]["memoryBytes"]["needed"], 400 << 20);
    assert_eq!(plan["workloads"][0]["pods"][0]["action"], "keep");
    let has_hint = |arguments: &[&str]| with_file(arguments, &off).stdout.contains("1 workload in mode Off");
    assert!(has_hint(&["plan", "-f"]) && !has_hint(&["plan", "--all-workloads", "-f"]));
}

#[test]
fn bare_numbers_an_old_api_version_and_a_bare_list_give_the_same_plan() {
    let loose = read(EXAMPLE).replace('"', "").replace("autoscaling.k8s.io/v1", "autoscaling.k8s.io/v1beta2");
    let loose = loose.replace("apiVersion: v1\nkind: List\nitems:\n", "");
    assert_eq!(with_file(&["plan", "-f"], &loose).stdout, plimsoll(&["plan", "-f", EXAMPLE]).stdout);
}

#[test]
fn with_invalid_settings_the_plan_follows_the_last_good_ones_as_the_daemon_does() {
    let map = |name, key: &str, text| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "plimsoll", "name": name}, "data": {key: text}});
    let invalid = map("plimsoll-config", "config.yaml", "dryRnu: true");
    assert_eq!(with_file(&["plan", "-f"], &invalid.to_string()).code, 2);
    let outcome = with_file(
        &["plan", "-f"],
        &json!([invalid, map("plimsoll-state", "settings.yaml", "dryRun: true")]).to_string(),
    );
    assert!(
        outcome.stderr.contains("dryRnu: unknown key") && outcome.stdout.contains("dryRun is on"),
        "{}",
        outcome.stderr
    );
}

#[test]
fn a_faulty_object_is_named_and_the_rest_are_planned() {
    let faulty =
        "apiVersion: v1\nkind: Node\nmetadata: {name: \"bad\\e[2J\"}\nstatus: {allocatable: {memory: 4GB}}";
    let outcome = with_file(&["plan", "-f", EXAMPLE, "-f"], faulty);
    assert_eq!((outcome.code, outcome.stdout), (2, plimsoll(&["plan", "-f", EXAMPLE]).stdout));
    let cause = r#"line 4: Node bad\u{1b}[2J: status.allocatable.memory: "4GB" is not a quantity"#;
    assert!(outcome.stderr.contains(cause), "{}", outcome.stderr);
}

#[test]
fn bad_input_exits_with_2_and_names_the_cause() {
    for (outcome, cause) in [
        (plimsoll(&["plan", "-f", "absent.yaml"]), "absent.yaml: No such file"),
        (with_file(&["plan", "-f"], "a: 1\n b: 2"), "line 2"),
        (with_file(&["plan", "-f"], "just words"), "holds no Kubernetes object"),
        (with_file(&["plan", "-f"], "{apiVersion: v1, kind: pod}"), "the kind is spelt Pod"),
        (
            with_file(&["config", "check"], "dryRun: true\nupdater: {intervl: 1m}"),
            "line 2: updater.intervl: unknown key; did you mean updater.interval?",
        ),
        (with_file(&["run", "--config"], "dryRun: 3"), "dryRun: found the integer `3`, expected a boolean"),
        (with_file(&["run", "--config"], ""), "to go back to the defaults, write {}"),
        (with_file(&["config", "check"], "dryRun:\nupdater:\n"), "line 1: dryRun: has no value"),
        (with_file(&["config", "check"], "# nothing"), "to go back to the defaults, write {}"),
        (
            with_file(&["config", "check"], "nodes: {externalGrpc: {enabled: true, address: 'provider:1'}}"),
            "needs TLS",
        ),
        (with_file(&["plan", "-f"], &format!("a: [{}]", "1,".repeat(10_000_000))), "the limit is 1 GiB"),
        (
            with_file(&["config", "import"], &format!("kind: [{}0]", "{},".repeat(2_000_000))),
            "the limit is 1 GiB",
        ),
        (with_file(&["config", "import"], &"a ".repeat(1_000_000)), "the limit of 1 MiB"),
        (with_file(&["backtest"], &"1,1,1\n".repeat(4_000_001)), "the limit is 4000000 lines"),
        (with_file(&["backtest"], &",".repeat(32_000_001)), "32000000 fields"),
        (
            with_file(&["plan", "-f"], &format!("[{}0]", "0,".repeat(1_000_000))),
            "the limit of 1000000 objects",
        ),
        (plimsoll(&["run", "--webhook-url", "http://127.0.0.1:1"]), "https://HOST:PORT"),
        (plimsoll(&["run", "--namespace", "../x"]), "lower-case letters"),
    ] {
        assert!(outcome.code == 2 && outcome.stderr.contains(cause), "{}: {}", outcome.code, outcome.stderr);
    }
}

#[test]
fn the_printed_defaults_are_valid_settings() {
    let defaults = plimsoll(&["config", "defaults"]).stdout;
    assert!(defaults.contains("minHistory: 1h"));
    assert_eq!(with_file(&["config", "check"], &defaults).code, 0);
    for transport in
        ["address: '127.0.0.1:1'", "address: '[::1]:1'", "address: 'provider:1', plaintext: true"]
    {
        let settings = format!("nodes: {{externalGrpc: {{enabled: true, {transport}}}}}");
        assert_eq!(with_file(&["config", "check"], &settings).code, 0, "{transport}");
    }
}

#[test]
fn without_a_cluster_it_says_so_and_what_to_do() {
    // Accepts and at once hangs up, as no API server does.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("https://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
    });
    for command in ["run", "plan"] {
        for (outcome, cause) in [
            (plimsoll(&[command]), "Pass --kubeconfig FILE or set KUBECONFIG".to_owned()),
            (
                with_file(&[command, "--kubeconfig"], &kubeconfig.to_string()),
                format!("cannot reach the API server at {server}"),
            ),
            (
                with_file(&[command, "--kubeconfig"], "users: [{user: {token: s3cret}\n  oops"),
                "kubeconfig cannot be used".into(),
            ),
        ] {
            assert!(
                outcome.code == 1 && outcome.stderr.contains(&cause),
                "{}: {}",
                outcome.code,
                outcome.stderr
            );
            assert!(!outcome.stderr.contains("s3cret"));
        }
    }
}

#[test]
fn upstreams_flags_become_settings_that_pass_the_check() {
    let flags = ["--recommendation-margin-fraction", "0.3", "--password=hunter2", "--v=4"];
    let imported = plimsoll(&[&["config", "import"], &flags[..]].concat());
    assert_eq!(
        serde_yaml::from_str::<Value>(&imported.stdout).unwrap(),
        json!({"recommender": {"marginFraction": 0.3}})
    );
    assert!(
        imported.stderr.starts_with("warning: not carried over: --password: mount it"),
        "{}",
        imported.stderr
    );
    assert_eq!((imported.code, with_file(&["config", "check"], &imported.stdout).code), (0, 0));

    let container = json!({"image": "registry.k8s.io/autoscaling/vpa-recommender:1.7.1", "args": flags});
    let deployment =
        json!({"kind": "Deployment", "spec": {"template": {"spec": {"containers": [container]}}}});
    assert_eq!(with_file(&["config", "import"], &deployment.to_string()).stdout, imported.stdout);
    assert_eq!(plimsoll(&["config", "import", EXAMPLE]).code, 2);
}
