//! A minimal HTTP server for the simulated services.

use std::{convert::Infallible, sync::Arc};

use hyper::{
    Request, Response,
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, runtime::Handle, sync::Notify};
use tokio_rustls::TlsAcceptor;

pub struct Server {
    pub port: u16,
    cut: Arc<Notify>,
}

impl Server {
    pub fn start<F, B>(
        runtime: &Handle,
        tls: Option<TlsAcceptor>,
        answer: impl Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<B>> + Send,
        B: Body<Data: Send, Error: std::error::Error + Send + Sync> + Send + 'static,
    {
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let server = Self { port: listener.local_addr().unwrap().port(), cut: Arc::default() };
        let cut = server.cut.clone();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                let (tls, answer, cut) = (tls.clone(), answer.clone(), cut.clone().notified_owned());
                let conversation = async move {
                    let service = service_fn(|request| async { Ok::<_, Infallible>(answer(request).await) });
                    let http = http1::Builder::new();
                    match tls {
                        None => http.serve_connection(TokioIo::new(stream), service).await.ok(),
                        Some(tls) => http
                            .serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service)
                            .await
                            .ok(),
                    }
                };
                tokio::spawn(async {
                    tokio::select! {
                        _ = conversation => {}
                        () = cut => {}
                    }
                });
            }
        });
        server
    }

    /// Drops every open connection.
    pub fn cut(&self) {
        self.cut.notify_waiters();
    }
}

pub fn json_response<B: From<Vec<u8>>>(status: u16, body: impl ToString) -> Response<B> {
    let head = Response::builder().status(status).header("content-type", "application/json");
    head.body(body.to_string().into_bytes().into()).unwrap()
}
