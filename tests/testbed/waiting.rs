//! Waits on conditions.

use std::{
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

/// Polls until `probe` succeeds. On a timeout the panic shows what it saw last.
pub fn wait_for<T, Seen: Debug>(what: &str, probe: impl FnMut() -> Result<T, Seen>) -> T {
    poll(what, Duration::from_secs(90), Duration::from_millis(100), probe)
}

/// As `wait_for`, with the caller's timeout and longest pause between polls.
pub fn poll<T, Seen: Debug>(
    what: &str,
    timeout: Duration,
    longest_pause: Duration,
    mut probe: impl FnMut() -> Result<T, Seen>,
) -> T {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_millis(10);
    loop {
        match probe() {
            Ok(value) => return value,
            Err(seen) if Instant::now() > deadline => {
                panic!("timed out waiting for {what}; last saw {seen:?}")
            }
            Err(_) => thread::sleep(pause),
        }
        pause = (pause * 2).min(longest_pause);
    }
}

/// Polls until `observe` gives `expected`.
pub fn wait_until<T: Debug + PartialEq<E>, E: Debug>(
    what: &str,
    expected: E,
    mut observe: impl FnMut() -> T,
) {
    wait_for(&format!("{what} to be {expected:?}"), || {
        let seen = observe();
        if seen == expected { Ok(()) } else { Err(seen) }
    });
}
