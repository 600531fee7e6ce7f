use serde_json::json;

use super::{selector::Selector, *};
use crate::{
    cluster::{
        Kind,
        fixture::{World, node, object, pod},
    },
    fit::Layout,
};

fn evaluate(selector: &str) -> Result<bool, String> {
    let device = json!({
        "attributes": {"model": {"string": "a100"}, "cores": {"int": 8}, "driver": {"version": "1.2.3+b"}, "pci.io/root": {"bool": true}},
        "capacity": {"memory": {"value": "40Gi"}},
    });
    let selector = Selector::compile(selector).map_err(|cause| cause.to_string())?;
    selector.matches("gpu.io", &serde_json::from_value(device).unwrap()).map_err(|cause| cause.to_string())
}

const TRUE_SELECTORS: [&str; 8] = [
    "device.driver == 'gpu.io' && device.attributes['gpu.io'].model.matches('^a[0-9]+$')",
    "device.capacity['gpu.io'].memory.compareTo(quantity('40960Mi')) == 0",
    "device.capacity['gpu.io'].memory.isGreaterThan(quantity('40G')) && quantity('1k').asInteger() == 1000 && !quantity('1m').isInteger() && quantity('1500m').asApproximateFloat() == 1.5",
    "device.attributes['gpu.io'].driver == semver('1.2.3') && device.attributes['gpu.io'].driver.minor() == 2",
    "cel.bind(gpu, device.attributes['gpu.io'], gpu.cores > 4 && gpu.model.upperAscii() in ['A100'])",
    "device.attributes['pci.io'].root && !has(device.attributes['other.io'].root)",
    "!('other.io' in device.attributes) && device.attributes['other.io'].?size.orValue(1) == 1",
    "['a', 'h'].exists(prefix, device.attributes['gpu.io'].model.startsWith(prefix))",
];

#[test]
fn selectors_have_the_functions_of_kubernetes() {
    for selector in TRUE_SELECTORS {
        assert_eq!(
            (selector, evaluate(selector), evaluate(&format!("!({selector})"))),
            (selector, Ok(true), Ok(false))
        );
    }
    assert_eq!(evaluate("device.attributes['gpu.io'].size == 1"), Err("the device has no size".into()));
}

#[test]
fn a_damaged_or_costly_selector_is_an_error() {
    for selector in TRUE_SELECTORS {
        assert!((0..selector.len()).filter(|end| evaluate(&selector[..*end]).is_err()).count() > 10);
    }
    let ten = "[0,1,2,3,4,5,6,7,8,9]";
    let nested = (0..8).fold("true".to_owned(), |inner, at| format!("{ten}.all(v{at}, {inner})"));
    for selector in
        [nested, format!("{}true{}", "(".repeat(4000), ")".repeat(4000)), "1+".repeat(4000) + "1 > 0"]
    {
        assert!(evaluate(&selector).is_err());
    }
    for step in [".map(x, x + x)", ".map(x, [x, x])", ".map(x, x.replace('a', 'aaaa'))"] {
        let outcome = evaluate(&format!("['a']{}.size() == 1", step.repeat(40)));
        assert!(outcome.as_ref().is_err_and(|cause| cause.contains("too large a value")), "{outcome:?}");
    }
    assert_eq!(evaluate("'a'.find('a') == 'a'"), Err("plimsoll does not know find".into()));
    assert_eq!(evaluate(&("1+".repeat(90) + "1 > 0")), Ok(true));
    assert_eq!(evaluate(&("true||".repeat(1500) + "true")), Ok(true));
}

/// The node `a` has two GPUs of the model a100, and the pod `p` has one claim with this `spec.devices`.
fn world(claim: &str) -> World {
    let mut world = World::default();
    world.add(node("a", "4", "16Gi")).gpus("a", 2, "a100").claim_template("gpu", claim);
    world.add(pod("p").claiming("gpu"));
    world
}

fn obstacles(world: &World) -> String {
    let incoming = IncomingPod::new(&world.cluster, world.pod("p"));
    let obstacles = Layout::whole(&world.cluster).node_filter(&incoming).obstacles(0);
    crate::model::joined(obstacles.iter().map(|it| it.describe("")), "; ")
}

#[test]
fn each_problem_names_the_claim_and_what_is_in_the_way() {
    let request =
        |fields: &str| format!("{{requests: [{{name: r, exactly: {{deviceClassName: gpu, {fields}}}}}]}}");
    let selecting =
        |expression: &str| request(&format!("selectors: [{{cel: {{expression: \"{expression}\"}}}}]"));
    let cases = [
        (request("count: 2"), ""),
        (
            request("count: 3"),
            "resource claim gpu needs 3 devices of class gpu for its request r, and the node has 2",
        ),
        (
            selecting("device.attributes['gpu.io'].model == 'h100'"),
            "resource claim gpu needs 1 device of class gpu for its request r with the selector `device.attributes['gpu.io'].model == 'h100'`, and the node has none",
        ),
        (
            selecting("device.attributes['gpu.io'].size == 1"),
            "resource claim gpu cannot be judged, because the selector `device.attributes['gpu.io'].size == 1` fails on a device of gpu.io: the device has no size",
        ),
        (
            request("capacity: {requests: {memory: 1Gi}}"),
            "resource claim gpu cannot be judged, because a request sets capacity",
        ),
        (
            request("").replace("gpu", "tpu"),
            "resource claim gpu needs the DeviceClass tpu, which does not exist",
        ),
        (request("count: 2").replace("]}", "], constraints: [{distinctAttribute: gpu.io/uuid}]}"), ""),
        (
            request("count: 2").replace("]}", "], constraints: [{distinctAttribute: gpu.io/model}]}"),
            "resource claim gpu finds no free devices there that meet its constraint on gpu.io/model",
        ),
    ];
    for (claim, expected) in cases {
        assert_eq!(obstacles(&world(&claim)), expected);
    }
}

#[test]
fn many_devices_that_are_alike_do_not_exhaust_the_search() {
    let requests = "[{name: many, exactly: {deviceClassName: gpu, count: 12}}, {name: pair, exactly: {deviceClassName: gpu, count: 2}}]";
    let mut world = world(&format!(
        "{{requests: {requests}, constraints: [{{requests: [pair], distinctAttribute: gpu.io/model}}]}}"
    ));
    world.gpus("a", 32, "a100");
    assert!(obstacles(&world).ends_with("its constraint on gpu.io/model"), "{}", obstacles(&world));
}

#[test]
fn a_device_with_a_taint_needs_a_toleration_and_one_with_counters_is_not_judged() {
    let with_device = |fields: &str, request: &str| {
        let mut world =
            world(&format!("{{requests: [{{name: r, exactly: {{deviceClassName: gpu, {request}}}}}]}}"));
        let spec = format!(
            "{{driver: gpu.io, nodeName: a, pool: {{name: a, resourceSliceCount: 1}}, devices: [{{name: d, {fields}}}]}}"
        );
        world.add(
            object("resource.k8s.io/v1", "ResourceSlice", "a")
                .with("metadata.namespace", "")
                .with_yaml("spec", &spec),
        );
        obstacles(&world)
    };
    let taint = "taints: [{key: hot, effect: NoSchedule}]";
    assert!(with_device(taint, "").ends_with("the node has none"));
    assert_eq!(with_device(taint, "tolerations: [{key: hot, operator: Exists}]"), "");
    assert!(with_device("consumesCounters: [{}]", "").ends_with("a device of gpu.io has consumesCounters"));
}

#[test]
fn nothing_is_judged_while_a_kind_of_devices_cannot_be_read() {
    let mut world = world("{requests: [{name: r, exactly: {deviceClassName: gpu}}]}");
    world.cluster.set_watch_failure(Kind::ResourceClaim, Some("it is forbidden".into()));
    assert_eq!(obstacles(&world), "resource claim gpu cannot be judged, because it is forbidden");
}

#[test]
fn a_pod_takes_its_devices_and_gives_them_back() {
    let mut world = world("{requests: [{name: r, exactly: {deviceClassName: gpu}}]}");
    world.add(pod("old").claiming("gpu").running_on("a")).allocate("old", "gpu", "a", 0);
    let [old, new] = ["old", "p"].map(|name| IncomingPod::new(&world.cluster, world.pod(name)));
    let mut layout = Layout::whole(&world.cluster);
    layout.place(0, &new);
    assert!(!layout.node_filter(&new).fits(0));
    layout.remove(0, &old);
    assert!(layout.node_filter(&new).fits(0));
    layout.place(0, &old);
    assert!(!layout.node_filter(&new).fits(0));
    layout.remove(0, &new);
    assert!(layout.node_filter(&new).fits(0));
}
