//! Inputs on which autoscalers have had pods refused, put to the real API server.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    FAST,
    testbed::{
        Testbed, items,
        objects::{deployment, machine_deployment, object, vpa, yaml},
        text, wait_for, wait_until,
    },
};

/// A namespace whose one VPA holds a given recommendation.
struct Case<'a> {
    bed: &'a Testbed,
    namespace: &'static str,
}

impl<'a> Case<'a> {
    fn new(bed: &'a Testbed, namespace: &'static str) -> Self {
        bed.add_namespace(namespace);
        Self { bed, namespace }
    }

    fn with(self, kind: &str, spec: &str) -> Self {
        let rule =
            object("v1", kind, "rule").with("metadata.namespace", self.namespace).with("spec", yaml(spec));
        self.bed.create(&rule);
        if kind == "ResourceQuota" {
            wait_until("the quota's status", true, || {
                self.bed.api.get(&rule.path())["status"]["used"].is_object()
            });
        }
        self
    }

    fn recommending(self, policy: &str, targets: &str) -> Self {
        self.annotated(&[], policy, targets)
    }

    fn annotated(self, annotations: &[(&str, &str)], policy: &str, targets: &str) -> Self {
        let autoscaler =
            annotations.iter().fold(vpa("web", "Initial"), |it, (key, value)| it.annotated(key, value));
        let autoscaler = autoscaler
            .with("metadata.namespace", self.namespace)
            .with("spec.targetRef", json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "web"}))
            .with(
                "spec.resourcePolicy.containerPolicies",
                yaml(&format!("[{{containerName: '*', {policy}}}]")),
            );
        self.bed.recommend(autoscaler, targets);
        self
    }

    /// The admitted pod, once the daemon has heard of the case and `settled` holds of the pod.
    fn admit(&self, containers: &str, settled: impl Fn(&Value) -> bool) -> Value {
        let mut containers = yaml(containers);
        containers.as_array_mut().unwrap().iter_mut().for_each(|container| container["image"] = "app".into());
        let owner = json!({"apiVersion": "example.com/v1", "kind": "Widget", "name": "web", "uid": "1", "controller": true});
        let pod = object("v1", "Pod", "web").with("metadata.namespace", self.namespace);
        let pod = pod.with("metadata.ownerReferences", [owner]).with("spec.containers", containers);
        wait_for(self.namespace, || match self.bed.dry_run(&pod) {
            Ok(pod)
                if pod["metadata"]["annotations"]["vpaObservedContainers"].is_string() && settled(&pod) =>
            {
                Ok(pod)
            }
            other => Err(other),
        })
    }

    fn resources(&self, resources: &str) -> Value {
        self.admit(&format!("[{{name: app, resources: {resources}}}]"), |_| true)["spec"]["containers"][0]["resources"].take()
    }
}

fn caps(pod: &Value) -> &str {
    text(&pod["metadata"]["annotations"]["plimsoll.dev/caps"])
}

fn bytes(pod: &Value, list: &str) -> Vec<i64> {
    let amount =
        |container: &Value| crate::differential::millis(&container["resources"][list]["memory"]).unwrap();
    let millis: Vec<_> = items(&pod["spec"]["containers"]).iter().map(amount).collect();
    assert!(millis.iter().all(|millis| millis % 1000 == 0), "whole bytes: {millis:?}");
    millis.into_iter().map(|millis| (millis / 1000) as i64).collect()
}

const POD_MAXIMUM: &str = "{limits: [{type: Pod, min: {memory: 5Mi}, max: {memory: 115Gi}},
    {type: Container, min: {memory: 5Mi}, defaultRequest: {memory: 256Mi}, default: {memory: 512Mi}}]}";

#[test]
fn the_policy_and_the_limit_policy_hold() {
    let bed = Testbed::new();
    let _daemon = bed.start_daemon();
    let written = "{requests: {cpu: 100m, memory: 256Mi}, limits: {cpu: 1, memory: 1Gi}}";
    for (controlled, other, expected) in [
        ("cpu", "memory", "{requests: {cpu: 587m, memory: 256Mi}, limits: {cpu: 5870m, memory: 1Gi}}"),
        ("memory", "cpu", "{requests: {cpu: 100m, memory: 1Gi}, limits: {cpu: '1', memory: 4Gi}}"),
    ] {
        let case = Case::new(&bed, controlled)
            .recommending(&format!("controlledResources: [{controlled}]"), "{app: {cpu: 587m, memory: 1Gi}}");
        let pod = case.admit(&format!("[{{name: app, resources: {written}}}]"), |_| true);
        assert_eq!(pod["spec"]["containers"][0]["resources"], yaml(expected));
        assert!(!pod["metadata"]["annotations"].to_string().contains(other), "{pod}");
    }

    let zero = Case::new(&bed, "zero").recommending("", "{app: {cpu: 587m}}");
    assert_eq!(
        zero.resources("{requests: {cpu: 0}, limits: {cpu: 0}}"),
        yaml("{requests: {cpu: '0'}, limits: {cpu: '0'}}")
    );
    let huge = "{name: app, resources: {requests: {cpu: 4611686018427387904m}}}";
    let pod = zero.admit(&format!("[{huge}, {}]", huge.replace("app", "other")), |_| true);
    assert_eq!(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"], "587m");

    let whole = Case::new(&bed, "whole").recommending("", "{app: {memory: 1548861637}}");
    assert_eq!(
        whole.resources("{requests: {memory: 768Mi}, limits: {memory: 1Gi}}")["limits"]["memory"],
        "2065148849"
    );

    let fixed =
        Case::new(&bed, "fixed").recommending("controlledValues: RequestsOnly", "{app: {cpu: 10350m}}");
    assert_eq!(fixed.resources("{requests: {cpu: 10}, limits: {cpu: 10}}")["requests"]["cpu"], "10");

    let fraction =
        Case::new(&bed, "fraction").recommending("minAllowed: {memory: 1.2Gi}", "{app: {memory: 1Mi}}");
    assert_eq!(fraction.resources("{}")["requests"]["memory"], "1288490189");

    let (written, targets) = (
        "{requests: {cpu: 500m, memory: 512Mi}, limits: {cpu: 1, memory: 4Gi}}",
        "{app: {cpu: 25m, memory: 4066212754}}",
    );
    let by_default = Case::new(&bed, "plain").recommending("", targets);
    assert_eq!(by_default.resources(written)["limits"], json!({"cpu": "1", "memory": "32529702032"}));
    let policies =
        [("plimsoll.dev/cpu-limit-policy", "ratio"), ("plimsoll.dev/memory-limit-policy", "cap=6Gi")];
    let by_policy = Case::new(&bed, "policy").annotated(&policies, "", targets);
    assert_eq!(by_policy.resources(written)["limits"], json!({"cpu": "50m", "memory": "6Gi"}));
}

#[test]
fn limit_ranges_and_quotas_are_met_to_the_byte() {
    let bed = Testbed::new();
    bed.add_node("large", "64", "1Ti");
    let _daemon = bed.start_daemon();
    let is_capped = |pod: &Value| caps(pod).contains("LimitRange rule has a Pod max of 115Gi");

    let case = Case::new(&bed, "two").with("LimitRange", POD_MAXIMUM);
    let case = case.recommending("", "{a: {memory: 130488397494}, b: {memory: 2539377048}}");
    let pod = case.admit(
        "[{name: a, resources: {limits: {memory: 1Gi}}}, {name: b, resources: {limits: {memory: 1Gi}}}]",
        is_capped,
    );
    assert_eq!(bytes(&pod, "limits"), [123_480_309_760 - 2_539_377_048, 2_539_377_048]);

    let case = Case::new(&bed, "four").with("LimitRange", POD_MAXIMUM).recommending(
        "minAllowed: {memory: 50Mi}",
        "{a-gone: {memory: 99Gi}, z: {memory: 6434836068}, y: {memory: 50Mi}, x: {memory: 50Mi}, w: {memory: 1312092764}}",
    );
    let containers = [
        ("{name: z, resources: {requests: {memory: 32Mi}}}", 6_434_836_068),
        ("{name: y, resources: {limits: {memory: 64Mi}}}", 50 << 20),
        ("{name: x, resources: {limits: {memory: 64Mi}}}", 50 << 20),
        ("{name: w, resources: {requests: {memory: 5Mi}}}", 1_312_092_764),
    ];
    for permutation in 0..24 {
        let mut left = containers.to_vec();
        let picks = [permutation / 6, permutation / 2 % 3, permutation % 2, 0];
        let (written, targets): (Vec<_>, Vec<_>) = picks.into_iter().map(|at| left.remove(at)).unzip();
        let pod = case.admit(&format!("[{}]", written.join(", ")), is_capped);
        assert_eq!(
            (bytes(&pod, "requests"), bytes(&pod, "limits").iter().sum()),
            (targets, 123_480_309_760_i64)
        );
    }

    let case =
        Case::new(&bed, "quota").with("LimitRange", "{limits: [{type: Container, max: {memory: 2560Mi}}]}");
    let case = case
        .with("ResourceQuota", "{hard: {limits.memory: 2Gi}}")
        .recommending("minAllowed: {memory: 768Mi}", "{app: {memory: 768Mi}}");
    let names_the_quota =
        |pod: &Value| caps(pod).contains("ResourceQuota rule has 0 of its 2Gi limits.memory in use");
    let pod = case.admit(
        "[{name: app, resources: {requests: {memory: 100Mi}, limits: {memory: 1000Mi}}}]",
        names_the_quota,
    );
    assert_eq!(
        pod["spec"]["containers"][0]["resources"],
        yaml("{requests: {memory: 768Mi}, limits: {memory: 2Gi}}")
    );
}

fn cpu_requests(bed: &Testbed, app: &str) -> Vec<Value> {
    bed.pods(app)
        .iter()
        .map(|pod| pod["spec"]["containers"][0]["resources"]["requests"]["cpu"].clone())
        .collect()
}

fn wait_for_cap(bed: &Testbed, name: &str, containing: &str) {
    wait_for(containing, || {
        Some(bed.wait_for_condition(name, "Capped", "True")).filter(|it| it.contains(containing)).ok_or(())
    });
}

#[test]
fn replicas_created_at_once_all_fit_their_quota_and_the_vpa_names_it() {
    let bed = Testbed::new();
    bed.configure(FAST);
    let daemon = bed.start_daemon();
    let quota = object("v1", "ResourceQuota", "team").with("spec.hard.cpu", "3");
    bed.create(&quota);
    wait_until("the quota's status", true, || bed.api.get(&quota.path())["status"]["used"].is_object());
    let web = deployment("web", 1, "100m", "50Mi").using("2", "60Mi");
    bed.create(&web);
    let autoscaler = vpa("web", "Initial");
    bed.create(&autoscaler);
    wait_for_cap(&bed, "web", "app cpu request 1500m instead of 2406m: ResourceQuota team allows 3 cpu");

    let stale = json!({"containerName": "gone", "target": {"cpu": "9"}});
    let status = json!({"status": {"recommendation": {"containerRecommendations": [stale]}}});
    bed.api.patch(&format!("{}/status", autoscaler.path()), status);
    wait_until("the listed containers", true, || !bed.vpa("web")["status"].to_string().contains("gone"));
    daemon.wait_for_passes("recommender", 1);

    // Eight replicas and a surge of two.
    bed.api.patch(&web.path(), json!({"spec": {"replicas": 0}}));
    wait_until("the quota in use", "0", || bed.api.get(&quota.path())["status"]["used"]["cpu"].take());
    bed.api.patch(&web.path(), json!({"spec": {"replicas": 8, "paused": true}}));
    bed.wait_until_ready("web", 8);
    assert_eq!(cpu_requests(&bed, "web"), ["300m"; 8]);
    assert_eq!(bed.events("FailedCreate"), [""; 0]);
}

#[test]
fn a_pod_grows_only_as_far_as_a_node_that_exists_or_can_be_added() {
    let bed = Testbed::new();
    bed.install_cluster_api(Duration::ZERO);
    bed.configure(&format!("{FAST}nodes: {{interval: 1s, clusterApi: {{enabled: true}}}}"));
    let _daemon = bed.start_daemon();
    let agent = deployment("agent", 0, "500m", "50Mi").with("kind", "DaemonSet").with("spec.replicas", ());
    bed.create(&agent);
    bed.wait_until_ready("agent", 1);
    let web = deployment("web", 1, "100m", "50Mi").using("20", "60Mi");
    bed.create(&web);
    bed.create(&vpa("web", "Initial"));
    wait_for_cap(&bed, "web", "node-1, has 7500m after DaemonSets");
    // Another recommender's status is not ours to write, so its caps come as events.
    bed.recommend(
        vpa("agent", "Initial").with("spec.targetRef.kind", "DaemonSet").with("metadata.name", "foreign"),
        "{app: {memory: 1Ti}}",
    );
    bed.wait_for_event("Capped", "instead of 1Ti: its node node-1 has 31.95Gi for it");
    bed.api.delete(&vpa("foreign", "").path());

    bed.create(&machine_deployment("large", 1, "16", "64Gi"));
    wait_for_cap(&bed, "web", "a new node of MachineDeployment/default/large, has 15500m after DaemonSets");
    bed.api.patch(&web.path(), json!({"spec": {"replicas": 2}}));
    bed.wait_until_ready("web", 2);
    assert!(cpu_requests(&bed, "web").contains(&json!("15500m")));
}

#[test]
fn an_injected_sidecar_is_sized_and_counted_and_a_boost_keeps_within_the_rules() {
    let bed = Testbed::new();
    let _daemon = bed.start_daemon();
    let resources = json!({"requests": {"cpu": "10m"}, "limits": {"cpu": "20m"}});
    bed.inject_sidecar(
        json!({"name": "proxy", "image": "proxy", "restartPolicy": "Always", "resources": resources}),
    );
    let case = Case::new(&bed, "mesh").with("LimitRange", "{limits: [{type: Pod, max: {cpu: 1}}]}");
    let case = case.recommending("", "{app: {cpu: 400m}, proxy: {cpu: 200m}}");
    let app = "[{name: app, resources: {requests: {cpu: 100m}, limits: {cpu: 200m}}}]";
    let cpu = |pod: &Value| {
        ["containers", "initContainers"]
            .map(|list| ["requests", "limits"].map(|it| pod["spec"][list][0]["resources"][it]["cpu"].clone()))
    };

    let pod = case.admit(app, |pod| caps(pod).contains("proxy"));
    assert_eq!(cpu(&pod), [["400m", "667m"], ["200m", "333m"]]);
    let originals: Value =
        serde_json::from_str(text(&pod["metadata"]["annotations"]["plimsoll.dev/original-resources"]))
            .unwrap();
    assert_eq!(
        originals,
        json!({"app": {"requests": {"cpu": "100m"}, "limits": {"cpu": "200m"}}, "proxy": resources})
    );

    let boost = json!({"containerName": "app", "startupBoost": {"cpu": {"type": "Factor", "factor": 3}}});
    let autoscaler = vpa("web", "").with("metadata.namespace", "mesh");
    bed.api.patch(&autoscaler.path(), json!({"spec": {"resourcePolicy": {"containerPolicies": [boost]}}}));
    let pod = case.admit(app, |pod| pod["metadata"]["annotations"]["vpaCpuStartupBoost/app"].is_string());
    assert_eq!(cpu(&pod), [["800m", "800m"], ["200m", "200m"]]);
}

#[test]
fn a_stateful_set_in_a_tight_quota_keeps_its_size_through_a_rollout() {
    let bed = Testbed::new();
    let quota = object("v1", "ResourceQuota", "team").with("spec.hard.cpu", "200m");
    bed.create(&quota);
    wait_until("the quota's status", true, || bed.api.get(&quota.path())["status"]["used"].is_object());
    bed.recommend(vpa("db", "Initial").with("spec.targetRef.kind", "StatefulSet"), "{app: {cpu: 95m}}");
    let _daemon = bed.start_daemon();
    bed.create(&deployment("db", 2, "10m", "50Mi").with("kind", "StatefulSet"));
    bed.wait_until_ready("db", 2);
    bed.kubectl(&["rollout", "restart", "statefulset/db"]);
    bed.kubectl(&["rollout", "status", "statefulset/db", "--timeout=90s"]);
    assert_eq!(cpu_requests(&bed, "db"), ["95m"; 2]);
}
