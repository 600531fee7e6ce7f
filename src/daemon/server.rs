//! An HTTP/1.1 server, with or without TLS, that limits the connections, buffers and time that clients can use.

use std::{
    convert::Infallible,
    future, io,
    pin::pin,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use http_body_util::combinators::UnsyncBoxBody;
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, BufReader},
    net::TcpListener,
    runtime::{Builder, Handle},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::endpoints::Endpoints;

pub type Reply = Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Moves a listener to a new thread with its own runtime, so that its requests never wait behind a relist or an actor's
/// pass.
pub fn move_to_own_thread(listener: TcpListener) -> io::Result<(TcpListener, Handle)> {
    let (listener, (send, started)) = (listener.into_std()?, mpsc::channel());
    thread::Builder::new().name("admission".into()).spawn(move || {
        match Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => runtime.block_on(async {
                let _ =
                    send.send(TcpListener::from_std(listener).map(|listener| (listener, Handle::current())));
                future::pending().await
            }),
            Err(error) => drop(send.send(Err(error))),
        }
    })?;
    started.recv().map_err(io::Error::other)?
}

/// Serves until the daemon stops, then lets the requests in flight finish.
pub async fn serve<F>(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    endpoints: Arc<Endpoints>,
    route: fn(Arc<Endpoints>, Request<Incoming>) -> F,
) where
    F: Future<Output = Reply> + Send + 'static,
{
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS as usize));
    let accepting = async {
        while let Ok(slot) = slots.clone().acquire_owned().await {
            let stream = match listener.accept().await {
                Ok((stream, _)) => stream,
                Err(error) => {
                    // The process has most likely run out of file descriptors, so an immediate retry would fail too.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let _ = stream.set_nodelay(true);
            let (tls, endpoints) = (tls.clone(), endpoints.clone());
            tokio::spawn(async move {
                match tls {
                    None => handle_connection(stream, endpoints, route).await,
                    // The buffer saves system calls: rustls reads 4 KiB at a time, and an AdmissionReview is longer.
                    Some(tls) => {
                        match timeout(
                            FIRST_REQUEST_TIMEOUT,
                            tls.accept(BufReader::with_capacity(16 << 10, stream)),
                        )
                        .await
                        {
                            Ok(Ok(stream)) => handle_connection(stream, endpoints, route).await,
                            failed => {
                                tracing::debug!(error = ?failed.map(Result::err), "TLS handshake failed")
                            }
                        }
                    }
                }
                drop(slot);
            });
        }
    };
    endpoints.context.stopping.run_until_cancelled(accepting).await;
    drop(listener);
    let _all_closed = slots.acquire_many(MAX_CONNECTIONS).await;
}

async fn handle_connection<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    endpoints: Arc<Endpoints>,
    route: fn(Arc<Endpoints>, Request<Incoming>) -> F,
) where
    F: Future<Output = Reply>,
{
    let got_request = CancellationToken::new();
    let service = service_fn(|request| {
        got_request.cancel();
        let reply = route(endpoints.clone(), request);
        async { Ok::<_, Infallible>(reply.await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(64 << 10);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        Err(_) = timeout(FIRST_REQUEST_TIMEOUT, got_request.cancelled()) => return,
        () = endpoints.context.stopping.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

const MAX_CONNECTIONS: u32 = 1024;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the API server's idle timeout of 90 s, so that the API server closes an idle connection first and never
/// sends a request into a closing socket.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
