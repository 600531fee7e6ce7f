//! The pages of the benchmark's kubelets, which are as long as real ones: 60 series for each container, each pod and
//! each pod's sandbox.

use std::fmt::Write;

use jiff::Timestamp;

use crate::workload::CONTAINERS;

pub struct PodOnNode {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

pub fn page(pods: &[PodOnNode]) -> String {
    let (mut page, now) = (String::new(), Timestamp::now());
    let read = [
        ("cpu_usage_seconds_total", r#"cpu="total","#, (now.as_second() % 1_000_000) as f64 / 10.0),
        ("memory_cache", "", 1e6),
        ("memory_failures_total", r#"failure_type="pgfault",scope="container","#, 1e5),
        ("memory_failures_total", r#"failure_type="pgfault",scope="hierarchy","#, 1e5),
        ("memory_failures_total", r#"failure_type="pgmajfault",scope="container","#, 0.0),
        ("memory_failures_total", r#"failure_type="pgmajfault",scope="hierarchy","#, 0.0),
        ("memory_max_usage_bytes", "", 1.5e8),
        ("memory_rss", "", 1.4e8),
        ("memory_total_active_file_bytes", "", 1e6),
        ("oom_events_total", "", 0.0),
        ("pressure_cpu_waiting_seconds_total", "", 1.5),
        ("pressure_memory_waiting_seconds_total", "", 0.0),
    ];
    let read = read.map(|(name, labels, value)| (name.to_owned(), labels, value));
    let others = (read.len()..60).map(|at| (format!("other_series_{at}_total"), "", at as f64));
    for (series, extra, value) in read.into_iter().chain(others) {
        for (at, PodOnNode { namespace, name, uid }) in pods.iter().enumerate() {
            for (index, container) in CONTAINERS.into_iter().chain(["", ""]).enumerate() {
                let mut rng = fastrand::Rng::with_seed((4 * at + index) as u64);
                let hash = format!("{:032x}{:032x}", rng.u128(..), rng.u128(..));
                let id = format!(
                    "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice/cri-containerd-{hash}.scope"
                );
                let labels = format!(
                    r#"container="{container}",{extra}id="{id}",image="registry.example.com/{name}:1",name="{hash}",namespace="{namespace}",pod="{name}""#
                );
                writeln!(page, "container_{series}{{{labels}}} {value:e} {}", now.as_millisecond()).unwrap();
            }
        }
    }
    page
}
