//! The program in the test pods. It carries out its arguments in order, and then waits for ever.
//!
//! | Argument | Effect |
//! |---|---|
//! | `hold=N` | Holds N MiB from now on |
//! | `burn=N` | Wants N millicores from now on |
//! | `wait=N` | Waits N seconds |
//! | `listen` | Opens port 8080, for a readiness probe |
//! | `cache=N` | Writes a file of N MiB, and keeps its pages in the cache |
//! | `child=N` | Starts a child that holds N MiB, and another 10 s after each one dies |
//! | `spike=N` | Whenever the file `/spike` appears, holds N MiB more for a moment |
//! | `relapse=N` | If the file `/state/relapse` exists, holds N MiB more for a moment |
//! | `exit` | Ends with success |

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    net::TcpListener,
    process::Command,
    thread,
    time::{Duration, Instant},
};

const MIB: usize = 1 << 20;

fn main() -> io::Result<()> {
    let mut held = Vec::new();
    for argument in env::args().skip(1) {
        let (step, amount) = argument.split_once('=').unwrap_or((&argument, "0"));
        let amount: usize = amount.parse().map_err(io::Error::other)?;
        match step {
            // Each block is large enough to be a mapping of its own, so a dropped one goes back to the kernel.
            "hold" => held.resize_with(amount, || std::hint::black_box(vec![1_u8; MIB])),
            "burn" => drop(thread::spawn(move || burn(amount as u64))),
            "wait" => thread::sleep(Duration::from_secs(amount as u64)),
            "listen" => {
                let listener = TcpListener::bind("0.0.0.0:8080")?;
                thread::spawn(move || listener.incoming().for_each(drop));
            }
            "cache" => {
                write_file(amount)?;
                // Keep rewriting the file, because some machines drop idle page cache.
                thread::spawn(move || {
                    while write_file(amount).is_ok() {
                        thread::sleep(Duration::from_secs(5));
                    }
                });
            }
            "child" => loop {
                let ending = Command::new(env::current_exe()?).arg(format!("hold={amount}")).status()?;
                println!("the child ended: {ending}");
                thread::sleep(Duration::from_secs(10));
            },
            "relapse" if fs::exists("/state/relapse")? => {
                drop(std::hint::black_box(vec![1_u8; amount * MIB]))
            }
            "relapse" => {}
            "spike" => loop {
                if fs::remove_file("/spike").is_ok() {
                    drop(std::hint::black_box(vec![1_u8; amount * MIB]));
                }
                thread::sleep(Duration::from_millis(200));
            },
            "exit" => return Ok(()),
            _ => return Err(io::Error::other(format!("unknown step {argument}"))),
        }
    }
    loop {
        thread::park();
    }
}

/// Uses `millicores` milliseconds of CPU in each second, or as much of that as the kernel allows.
fn burn(millicores: u64) {
    loop {
        let end = Instant::now() + Duration::from_secs(1);
        let enough = milliseconds_used() + millicores;
        while Instant::now() < end && milliseconds_used() < enough {}
        thread::sleep(end.saturating_duration_since(Instant::now()));
    }
}

fn milliseconds_used() -> u64 {
    let stat = fs::read_to_string("/proc/self/stat").unwrap();
    // User and system time, in hundredths of a second.
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap() * 10).sum()
}

/// The file is never read, so that its pages stay inactive and do not count in the working set.
fn write_file(mebibytes: usize) -> io::Result<()> {
    let block = vec![1; MIB];
    let mut file = File::options().create(true).write(true).truncate(false).open("/cached")?;
    for written in 1..=mebibytes {
        file.write_all(&block)?;
        // On cgroup v1, a cache full of dirty pages causes OOM kills.
        if written % 32 == 0 {
            file.sync_data()?;
        }
    }
    Ok(())
}
