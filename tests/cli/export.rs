//! `export`, and what `plan` says about manifests that have not been applied.

use super::*;

/// As `helm template` prints them, without namespaces. Each VPA has a recommendation.
const APPS: &str = r#"
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 3
  template:
    spec:
      initContainers:
        - {name: migrate, image: m}
        - {name: proxy, image: p, restartPolicy: Always, resources: {requests: {cpu: 10m, memory: 20Mi}, limits: {memory: 30Mi}}}
      containers:
        - {name: logs, image: l, resources: {requests: {cpu: 7m}}}
        - {name: app, image: a, resources: {requests: {cpu: "2", memory: 4Gi}, limits: {memory: 4Gi}}}
---
apiVersion: autoscaling.k8s.io/v1
kind: VerticalPodAutoscaler
metadata: {name: web}
spec:
  targetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
  updatePolicy: {updateMode: "Off"}
  resourcePolicy: {containerPolicies: [{containerName: proxy, maxAllowed: {cpu: 33m}}]}
status:
  recommendation:
    containerRecommendations:
      - {containerName: app, target: {cpu: 587m, memory: "1470157273"}}
      - {containerName: proxy, target: {cpu: 32m, memory: "63544758"}}
      - {containerName: injected, target: {cpu: 50m, memory: 50Mi}}
---
apiVersion: batch/v1
kind: CronJob
metadata: {name: nightly}
spec:
  jobTemplate:
    spec:
      template:
        spec:
          containers: [{name: job, image: j, resources: {requests: {cpu: 500m, memory: 1Gi}}}]
---
apiVersion: autoscaling.k8s.io/v1
kind: VerticalPodAutoscaler
metadata: {name: nightly}
spec: {targetRef: {apiVersion: batch/v1, kind: CronJob, name: nightly}}
status:
  recommendation: {containerRecommendations: [{containerName: job, target: {cpu: 1168m, memory: 100Mi}}]}
  conditions: [{type: LowConfidence, status: "True", reason: ShortMemoryHistory}]
"#;

fn documents(text: &str) -> Vec<Value> {
    use serde::Deserialize;
    serde_yaml::Deserializer::from_str(text).map(|it| Value::deserialize(it).unwrap()).collect()
}

fn plan(manifests: &str) -> Value {
    serde_json::from_str(&with_file(&["plan", "-n", "shop", "-o", "json", "-f"], manifests).stdout).unwrap()
}

#[test]
fn patches_hold_rounded_values_within_the_caps_and_say_what_they_leave_out() {
    let outcome = with_file(&["export", "-n", "shop", "-f"], APPS);
    let [job, web] = &documents(&outcome.stdout)[..] else { panic!("{}{}", outcome.stdout, outcome.stderr) };
    let app = json!({"requests": {"cpu": "600m", "memory": "1408Mi"}, "limits": {"memory": "4Gi"}});
    let proxy = json!({"requests": {"cpu": "33m", "memory": "64Mi"}, "limits": {"memory": "96Mi"}});
    let pod = json!({
        "containers": [{"name": "logs"}, {"name": "app", "resources": app}],
        "initContainers": [{"name": "migrate"}, {"name": "proxy", "resources": proxy}],
    });
    assert_eq!(
        *web,
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "namespace": "shop"}, "spec": {"template": {"spec": pod}}})
    );
    assert_eq!(
        job["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"][0]["resources"],
        json!({"requests": {"cpu": "1200m"}})
    );
    assert_eq!(
        outcome.stderr,
        "warning: the memory of CronJob/shop/nightly is left out: there is less history than recommender.minHistory\n"
    );

    let values = documents(&with_file(&["export", "-o", "values", "-f"], APPS).stdout);
    assert_eq!(values[1], json!({"app": {"resources": app}, "proxy": {"resources": proxy}}));
}

#[test]
fn an_export_keeps_the_qos_class_and_a_block_of_values_is_whole() {
    let fixed = APPS
        .replace("resources: {requests: {cpu: 500m, memory: 1Gi}}", "resources: {requests: {cpu: 1, memory: 1Gi}, limits: {cpu: 1200m, memory: 1Gi}}")
        .replace("kind: CronJob, name: nightly}}", "kind: CronJob, name: nightly}, resourcePolicy: {containerPolicies: [{containerName: job, controlledValues: RequestsOnly}]}}");
    let values = documents(&with_file(&["export", "-o", "values", "-f"], &fixed).stdout);
    let expected =
        json!({"requests": {"cpu": "1168m", "memory": "1Gi"}, "limits": {"cpu": "1200m", "memory": "1Gi"}});
    assert_eq!(values[0]["job"]["resources"], expected);
}

#[test]
fn an_export_that_would_mix_namespaces_or_finds_no_workload_fails() {
    let twice = format!("{APPS}---{}", APPS.replace("metadata: {", "metadata: {namespace: staging, "));
    for (flag, cause) in [
        ("--without-namespace", "choose one with -n"),
        ("--exclude-namespace=default,staging", "no workload to export"),
    ] {
        let outcome = with_file(&["export", flag, "-f"], &twice);
        assert!(
            outcome.code == 2 && outcome.stdout.is_empty() && outcome.stderr.contains(cause),
            "{}",
            outcome.stderr
        );
    }
    let repeated = format!("{APPS}---{}", APPS.replace("replicas: 3", "replicas: 4"));
    assert!(with_file(&["plan", "-f"], &repeated).stderr.contains("Deployment default/web more than once"));
}

#[test]
fn a_folder_gets_a_file_for_each_workload_and_no_other_file_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    let export =
        |manifests| with_file(&["export", "--dir", folder.path().to_str().unwrap(), "-f"], manifests);
    let file = folder.path().join("default.deployment.web.yaml");
    assert_eq!((export(APPS).code, export(APPS).code), (0, 0));
    assert!(fs::read_to_string(&file).unwrap().contains("1408Mi"));
    let escaping = APPS.replace("name: web", "name: ../web");
    assert!(export(&escaping).stderr.contains("cannot be a part of a file's name"));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);

    fs::write(&file, "mine").unwrap();
    assert_eq!((export(APPS).code, &*fs::read_to_string(&file).unwrap()), (2, "mine"));
}

#[test]
fn on_manifests_alone_the_totals_come_from_the_replicas_and_the_largest_saving_is_first() {
    let plan = plan(APPS);
    let web = &plan["workloads"][0];
    assert_eq!(
        json!([web["namespace"], web["target"], web["replicas"]]),
        json!(["shop", "Deployment/web", 3])
    );
    assert_eq!(
        web["totals"]["cpuMillicores"],
        json!({"current": 6051, "proposed": 1878, "reclaimed": 4239, "needed": 66})
    );
    assert_eq!(plan["namespaces"], json!([{"name": "shop", "workloads": 2, "totals": plan["totals"]}]));
    let table = with_file(&["plan", "--all-workloads", "-f"], APPS.split("---").next().unwrap()).stdout;
    assert!(
        table.contains("Deployment/default/web")
            && !table.contains("no live pod")
            && !table.contains("the VPA"),
        "{table}"
    );
}

#[test]
fn a_name_stays_text_in_csv_and_markdown() {
    let manifests = APPS.replace("ame: app,", r#"ame: "=A1,\"|<b>[x](y)","#);
    let csv = with_file(&["plan", "-o", "csv", "-f"], &manifests).stdout;
    let row = r#"default,Deployment/web,"'=A1,""|<b>[x](y)",cpu,cores,3,,,2,0.587,,,4.239"#;
    assert!(csv.starts_with("namespace,workload,") && csv.lines().any(|line| line == row), "{csv}");
    let markdown = with_file(&["plan", "-o", "markdown", "-f"], &manifests).stdout;
    assert!(markdown.contains(r#"| 3 | =A1,"\|\<b>\[x\](y) | cpu | 2 -> 587m | none |"#), "{markdown}");
}

#[test]
fn a_request_under_an_hpa_is_left_out_while_no_checkpoint_has_its_demand() {
    let hpa = "{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {name: web}, spec: {maxReplicas: 9,
        scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web},
        metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 70}}}]}}";
    let condition = "status:\n  conditions: [{type: SizedForHpa, status: \"True\", reason: CpuDemand}]\n";
    let apps = APPS.replacen("status:\n", condition, 1);
    let outcome = with_file(&["export", "-f"], &format!("{apps}---\n{hpa}"));
    assert!(outcome.stderr.contains("no checkpoint has a day of its demand"), "{}", outcome.stderr);
    assert!(outcome.stdout.contains("1408Mi") && !outcome.stdout.contains("600m"), "{}", outcome.stdout);
}

#[test]
fn a_request_that_falls_below_a_declared_heap_has_a_note() {
    for (heap, has_note) in [("2g", true), ("1g", false)] {
        let apps = APPS.replace("image: a,", &format!("image: a, command: [java, -Xmx{heap}],"));
        let notes = plan(&apps)["workloads"][0]["notes"].to_string();
        assert_eq!(notes.contains("app declares a heap of"), has_note, "{notes}");
        assert_eq!(with_file(&["export", "-f"], &apps).stderr.contains("app declares a heap of"), has_note);
    }
}
