use super::*;
use crate::cluster::fixture::{Draft, World, node, object, pod};

/// The obstacles to `candidate` on `host`, a node named `a` that has the pods in `running`.
fn obstacles(host: Draft, running: &[Draft], candidate: Draft) -> Vec<String> {
    let mut world = World::default();
    world.add(host).add(candidate.named("candidate"));
    for running_pod in running {
        world.add(running_pod.clone().running_on("a"));
    }
    let incoming = IncomingPod::new(&world.cluster, world.pod("candidate"));
    let obstacles = Layout::whole(&world.cluster).node_filter(&incoming).obstacles(0);
    obstacles.iter().map(|obstacle| obstacle.describe("other pods").to_string()).collect()
}

fn fits(host: Draft, candidate: Draft) -> bool {
    obstacles(host, &[], candidate).is_empty()
}

#[test]
fn every_obstacle_is_reported_with_its_numbers() {
    let host =
        node("a", "2", "4Gi").with_yaml("spec.taints", "[{key: gpu, value: 'yes', effect: NoSchedule}]");
    let candidate = pod("").requests("1500m", "5Gi").with("spec.nodeSelector.pool", "big");
    assert_eq!(
        obstacles(host, &[pod("r").requests("501m", "0")], candidate),
        [
            "the pod does not tolerate its taint gpu=yes:NoSchedule",
            "it lacks the nodeSelector label pool=big",
            "the pod requests cpu 1500m, and it has 2 allocatable of which other pods take 501m",
            "the pod requests memory 5Gi, and it has 4Gi allocatable",
        ]
    );
}

#[test]
fn a_pod_needs_its_largest_init_container_plus_sidecars_and_overhead() {
    let candidate = pod("").requests("1", "0").with("spec.overhead.cpu", "10m").with_yaml(
        "spec.initContainers",
        "[{name: early, resources: {requests: {cpu: 2100m}}},
          {name: proxy, restartPolicy: Always, resources: {requests: {cpu: 200m}}},
          {name: late, resources: {limits: {cpu: 2}}}]",
    );
    assert!(fits(node("a", "2210m", "1Gi"), candidate.clone()));
    assert!(!fits(node("a", "2209m", "1Gi"), candidate.clone()));
    assert!(!fits(node("a", "3", "1Gi"), candidate.with("spec.resources.requests.cpu", "3")));
}

#[test]
fn a_request_of_zero_passes_on_an_overcommitted_node() {
    assert!(
        obstacles(node("a", "1", "1Gi"), &[pod("r").requests("2", "0")], pod("").requests("0", "1Mi"))
            .is_empty()
    );
}

#[test]
fn pod_slots_and_extended_resources_run_out() {
    let host = node("a", "1", "1Gi").with("status.allocatable.pods", 1);
    let candidate = pod("").with_yaml("spec.containers.0.resources.limits", "{example.com/gpu: 1}");
    assert_eq!(
        obstacles(host, &[pod("r")], candidate),
        ["other pods fill its 1 pod slots", "the pod requests example.com/gpu 1, and it has 0 allocatable"]
    );
}

#[test]
fn node_affinity_needs_one_whole_term() {
    let host = node("a", "1", "1Gi").with_yaml("metadata.labels", "{zone: b, generation: '5'}");
    for (terms, expected) in [
        ("[{matchExpressions: [{key: zone, operator: In, values: [a, b]}]}]", true),
        ("[{matchExpressions: [{key: disk, operator: NotIn, values: [hdd]}]}]", true),
        ("[{matchExpressions: [{key: generation, operator: Gt, values: ['4']}]}]", true),
        ("[{matchExpressions: [{key: zone, operator: Lt, values: ['4']}]}]", false),
        ("[{matchExpressions: [{key: zone, operator: Exists}, {key: disk, operator: Exists}]}]", false),
        ("[{}, {matchFields: [{key: metadata.name, operator: In, values: [a]}]}]", true),
        ("[{}]", false),
        ("[]", false),
    ] {
        let path =
            "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
        assert_eq!(fits(host.clone(), pod("").with_yaml(path, terms)), expected, "{terms}");
    }
}

#[test]
fn tolerations_match_key_value_and_effect() {
    let host = node("a", "1", "1Gi").with_yaml(
        "spec.taints",
        "[{key: k, value: v, effect: NoExecute}, {key: soft, effect: PreferNoSchedule}]",
    );
    for (toleration, expected) in [
        ("[{operator: Exists}]", true),
        ("[{key: k, value: v}]", true),
        ("[{key: k, value: w}]", false),
        ("[{key: k, operator: Exists, effect: NoSchedule}]", false),
    ] {
        assert_eq!(
            fits(host.clone(), pod("").with_yaml("spec.tolerations", toleration)),
            expected,
            "{toleration}"
        );
    }
}

#[test]
fn host_ports_conflict_on_a_shared_address() {
    let listening = |name, port| pod(name).with_yaml("spec.containers.0.ports", port);
    let running_pod =
        [listening("r", "[{hostPort: 80, hostIP: 127.0.0.2}]").owned_by("DaemonSet", "ingress")];
    let conflicts = |port| obstacles(node("a", "1", "1Gi"), &running_pod, listening("", port));
    assert_eq!(conflicts("[{hostPort: 80}]"), ["DaemonSet ingress holds host port 80/TCP"]);
    assert!(conflicts("[{hostPort: 80, hostIP: 127.0.0.3}, {hostPort: 80, protocol: UDP}]").is_empty());
}

#[test]
fn a_volume_stays_attached_when_a_pod_that_was_only_tried_on_the_node_is_taken_back() {
    let mut world = World::default();
    let global = |kind, name| object("storage.k8s.io/v1", kind, name).with("metadata.namespace", "");
    world
        .add(node("a", "2", "4Gi"))
        .add(global("CSINode", "a").with_yaml("spec.drivers", "[{name: disks, allocatable: {count: 1}}]"))
        .add(
            global("VolumeAttachment", "left")
                .with_yaml("spec", "{attacher: disks, nodeName: a, source: {persistentVolumeName: one}}"),
        );
    for name in ["one", "two"] {
        let volume = object("v1", "PersistentVolume", name).with("metadata.namespace", "");
        let claim = object("v1", "PersistentVolumeClaim", name)
            .with_yaml("metadata.annotations", "{pv.kubernetes.io/bind-completed: 'yes'}");
        world
            .add(volume.with("spec.csi.driver", "disks").with("spec.csi.volumeHandle", name))
            .add(claim.with("spec.volumeName", name).with("status.phase", "Bound"))
            .add(pod(name).with_yaml(
                "spec.volumes",
                &format!("[{{name: data, persistentVolumeClaim: {{claimName: {name}}}}}]"),
            ));
    }
    let [one, two] = ["one", "two"].map(|name| IncomingPod::new(&world.cluster, world.pod(name)));
    let mut layout = Layout::whole(&world.cluster);
    layout.place(0, &one);
    assert!(layout.remove(0, &one));
    assert!(matches!(layout.node_filter(&two).obstacles(0)[..], [Obstacle::AttachLimit { .. }]));
}
