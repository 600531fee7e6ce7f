//! Only the leader knows what it has decided, so a follower fetches each page from the leader.
//!
//! The request goes to the webhook's port, which is the only port that has TLS and that every network lets through. Both
//! sides prove that they hold the webhook's key: the leader by its certificate, and the follower by a token.

use std::{net::SocketAddr, time::Duration};

use http_body_util::{BodyExt, Limited};
use hyper::{
    HeaderMap, Request, StatusCode,
    body::Bytes,
    header::{AUTHORIZATION, HeaderValue},
};
use kube::{Client, client::Body};
use ring::digest::{SHA256, digest};

use crate::{daemon::certificate::PeerTrust, model::root_cause};

/// Comes before the page's path.
pub const PREFIX: &str = "/dashboard";

pub async fn fetch(trust: &PeerTrust, leader: SocketAddr, page: &str) -> Result<(StatusCode, Bytes), String> {
    let fetching = async {
        let mut config = kube::Config::new(format!("https://{leader}").parse()?);
        let mut token = HeaderValue::try_from(&trust.token)?;
        token.set_sensitive(true);
        config.headers.push((AUTHORIZATION, token));
        (config.default_retry, config.connect_timeout) = (false, Some(CONNECT_DEADLINE));
        (config.root_cert, config.tls_server_name) =
            (Some(trust.authorities.clone()), Some(trust.name.clone()));
        let request = Request::get(format!("{PREFIX}{page}")).body(Body::empty())?;
        let (head, body) = Client::try_from(config)?.send(request).await?.into_parts();
        if !head.headers.get("content-type").is_some_and(|it| it.as_bytes().starts_with(b"text/html")) {
            return Err(format!("it answers {}", head.status).into());
        }
        Ok::<_, tower::BoxError>((
            head.status,
            Limited::new(body, MAX_PAGE_BYTES).collect().await?.to_bytes(),
        ))
    };
    let fetched = tokio::time::timeout(DEADLINE, fetching).await;
    fetched
        .map_err(|_| format!("no answer within {}s", DEADLINE.as_secs()))?
        .map_err(|error| root_cause(&*error))
}

/// Digests are compared, so that the time that this takes says nothing about the token.
pub fn is_from_a_replica(trust: &PeerTrust, headers: &HeaderMap) -> bool {
    let expected = digest(&SHA256, trust.token.as_bytes());
    headers
        .get(AUTHORIZATION)
        .is_some_and(|given| digest(&SHA256, given.as_bytes()).as_ref() == expected.as_ref())
}

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
const DEADLINE: Duration = Duration::from_secs(30);
const MAX_PAGE_BYTES: usize = 16 << 20;
