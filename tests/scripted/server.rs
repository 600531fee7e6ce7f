//! An HTTP server on loopback whose replies a closure gives.

use std::{convert::Infallible, sync::Arc};

use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response,
    body::{Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

/// Returns its URL. `script` is given the path of a call, or else its form as `key=value key=value`. If the
/// script gives the status 0, the call hangs.
pub async fn serve(script: impl Fn(String) -> (u16, String) + Send + Sync + 'static) -> String {
    let (listener, script) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(script));
    let url = format!("http://{}", listener.local_addr().unwrap());
    let service = service_fn(move |request: Request<Incoming>| {
        let script = script.clone();
        async move {
            let path = request.uri().path().to_owned();
            let body = request.into_body().collect().await.unwrap().to_bytes();
            let form: Vec<_> =
                form_urlencoded::parse(&body).map(|(key, value)| format!("{key}={value}")).collect();
            let (status, reply) = script(if form.is_empty() { path } else { form.join(" ") });
            if status == 0 {
                std::future::pending::<()>().await;
            }
            Ok::<_, Infallible>(
                Response::builder().status(status).body(Full::new(Bytes::from(reply))).unwrap(),
            )
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    url
}
