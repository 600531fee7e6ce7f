//! Feeds the metrics API from the kubelets, by metrics-server's rules: CPU is the rate between a
//! container's last two readings, and a pod is listed only once each of its containers has two.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::testbed::{Api, Testbed, text};

/// The readings of the containers on each node, by node name.
#[derive(Clone, Default)]
pub struct Usage(Arc<Mutex<BTreeMap<String, Containers>>>);

/// The newest reading of each container, and the one before.
type Containers = BTreeMap<Container, (Reading, Option<Reading>)>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Container {
    namespace: String,
    pod: String,
    name: String,
}

#[derive(Clone, Copy, Default)]
struct Reading {
    millisecond: i64,
    started: f64,
    cpu_seconds: f64,
    working_set: f64,
}

impl Usage {
    pub fn serve(bed: &Testbed) -> Self {
        let usage = Self::default();
        let source = usage.clone();
        bed.metrics.use_source(move |pod, _| source.of(pod));
        usage
    }

    pub fn scrape(&self, api: &Api, node: &str) {
        let (usage, api, node) = (self.clone(), api.clone(), node.to_owned());
        api.runtime.clone().spawn(async move {
            let path = format!("/api/v1/nodes/{node}/proxy/metrics/resource");
            loop {
                let page = api.call("GET", &path, &Value::Null).await.unwrap_or_default();
                record(usage.0.lock().entry(node.clone()).or_default(), parse(text(&page)));
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        });
    }

    fn of(&self, pod: &Value) -> Option<Value> {
        let (nodes, metadata) = (self.0.lock(), &pod["metadata"]);
        let on_node = nodes.get(text(&pod["spec"]["nodeName"]))?.iter();
        let (mut containers, mut oldest) = (Vec::new(), None::<(i64, i64)>);
        for (container, (last, before)) in
            on_node.filter(|(it, _)| metadata["name"] == it.pod && metadata["namespace"] == it.namespace)
        {
            let before = (*before)?;
            let window = last.millisecond - before.millisecond;
            let nanocores = (last.cpu_seconds - before.cpu_seconds) * 1e12 / window as f64;
            let usage = json!({"cpu": format!("{nanocores:.0}n"), "memory": format!("{:.0}Ki", last.working_set / 1024.0)});
            containers.push(json!({"name": container.name, "usage": usage}));
            oldest = oldest.into_iter().chain([(last.millisecond, window)]).min();
        }
        let (millisecond, window) = oldest?;
        Some(json!({
            "metadata": {"namespace": metadata["namespace"], "name": metadata["name"], "labels": metadata["labels"]},
            "timestamp": Timestamp::from_second(millisecond / 1000).unwrap(),
            "window": format!("{}s", window as f64 / 1000.0),
            "containers": containers,
        }))
    }
}

fn record(known: &mut Containers, readings: BTreeMap<Container, Reading>) {
    let readings = readings.into_iter().filter(|(_, it)| it.cpu_seconds > 0.0 && it.working_set > 0.0);
    let pairs = readings.map(|(container, new)| {
        let pair = match known.get(&container) {
            // The readings from before a container's restart are discarded.
            Some((last, _)) if last.started != new.started || last.cpu_seconds > new.cpu_seconds => {
                (new, None)
            }
            Some((last, _)) if last.millisecond < new.millisecond => (new, Some(*last)),
            Some(unchanged) => *unchanged,
            None => (new, None),
        };
        (container, pair)
    });
    *known = pairs.collect();
}

/// A line reads `series{container="app",namespace="default",pod="web"} value millisecond`.
fn parse(page: &str) -> BTreeMap<Container, Reading> {
    let mut readings = BTreeMap::<_, Reading>::new();
    for (series, rest) in page.lines().filter_map(|line| line.strip_prefix("container_")?.split_once('{')) {
        let (labels, numbers) = rest.split_once("} ").unwrap();
        let label = |name: &str| {
            let value = labels.split(',').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
            value.unwrap().trim_matches('"').to_owned()
        };
        let container =
            Container { namespace: label("namespace"), pod: label("pod"), name: label("container") };
        let (reading, mut numbers) = (readings.entry(container).or_default(), numbers.split(' '));
        let value = numbers.next().unwrap().parse().unwrap();
        match series {
            "cpu_usage_seconds_total" => {
                (reading.cpu_seconds, reading.millisecond) = (value, numbers.next().unwrap().parse().unwrap())
            }
            "memory_working_set_bytes" => reading.working_set = value,
            "start_time_seconds" => reading.started = value,
            _ => {}
        }
    }
    readings
}
