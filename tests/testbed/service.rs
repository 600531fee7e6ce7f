//! Simulates kube-proxy for several replicas: each new connection goes to a replica that passed its last probe.

use std::{thread, time::Duration};

use tokio::net::{TcpListener, TcpStream};

use super::{Daemon, Shared, Testbed, daemon::dial, wait_until};

pub struct Service {
    /// The probe port and the webhook port of each replica.
    replicas: Shared<Vec<(u16, u16)>>,
    /// The webhook ports of the ready replicas.
    endpoints: Shared<Vec<u16>>,
}

impl Testbed {
    pub fn service(&self) -> Service {
        let service = Service { replicas: Shared::default(), endpoints: Shared::default() };
        let listener = self.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        self.route_service_to(listener.local_addr().unwrap().port());
        let endpoints = service.endpoints.clone();
        self.runtime.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let Some(port) = fastrand::choice(endpoints.lock().clone()) else { continue };
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
        });

        let (replicas, endpoints) = (std::sync::Arc::downgrade(&service.replicas), service.endpoints.clone());
        thread::spawn(move || {
            while let Some(replicas) = replicas.upgrade().map(|it| it.lock().clone()) {
                *endpoints.lock() =
                    replicas.into_iter().filter(|(probes, _)| is_ready(*probes)).map(|it| it.1).collect();
                thread::sleep(PROBE_PERIOD);
            }
        });
        service
    }
}

impl Service {
    /// Returns once the replica is among the endpoints.
    pub fn add(&self, daemon: Daemon) -> Daemon {
        self.replicas.lock().push((daemon.http_port, daemon.webhook_port));
        wait_until("the Service's new endpoint", true, || {
            self.endpoints.lock().contains(&daemon.webhook_port)
        });
        daemon
    }
}

fn is_ready(port: u16) -> bool {
    let stream = dial(port).ok().filter(|stream| stream.set_read_timeout(Some(PROBE_PERIOD * 2)).is_ok());
    let answer = stream
        .and_then(|it| Daemon::exchange(it, "GET /readyz HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"));
    answer.is_some_and(|(status, _)| status == 200)
}

const PROBE_PERIOD: Duration = Duration::from_secs(1);
