//! The usual series about the process, where there is a `/proc` to read them from.

use std::fs;

use super::Page;

pub fn measure(page: &mut Page) {
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The fields after the program's name, which may itself hold spaces, start with the third.
    let fields: Vec<_> = stat.rsplit_once(") ").map_or("", |(_, rest)| rest).split(' ').collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<f64>().ok();
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let resident = status
        .lines()
        .find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse::<f64>().ok());
    let readings = [
        (
            "process_cpu_seconds_total",
            field(14).zip(field(15)).map(|(user, system)| (user + system) / TICKS_A_SECOND),
        ),
        ("process_threads", field(20)),
        ("process_resident_memory_bytes", resident.map(|kibibytes| kibibytes * 1024.0)),
        ("process_open_fds", fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as f64)),
    ];
    for (name, value) in readings {
        value.into_iter().for_each(|value| page.add(name, &[], value));
    }
}

/// `USER_HZ`, which Linux fixes at this.
const TICKS_A_SECOND: f64 = 100.0;
