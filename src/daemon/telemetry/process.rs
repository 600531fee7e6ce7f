//! The standard `process_*` metrics.

use super::Page;

pub fn measure(page: &mut Page) {
    let process = metrics_process::collector::collect();
    let count = |count: Option<u64>| count.map(|count| count as f64);
    let readings = [
        ("process_cpu_seconds_total", process.cpu_seconds_total),
        ("process_threads", count(process.threads)),
        ("process_resident_memory_bytes", count(process.resident_memory_bytes)),
        ("process_open_fds", count(process.open_fds)),
    ];
    for (name, value) in readings {
        value.into_iter().for_each(|value| page.add(name, &[], value));
    }
}
