//! The read-only dashboard's routes, and the fetching of each page's data. `report::html` renders the pages.

mod forwarding;
mod notices;
mod view;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc};

use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode,
    body::{Bytes, Incoming},
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, HeaderValue},
    http::uri::Authority,
};
use tokio::task::block_in_place;

pub use self::{forwarding::PREFIX as FORWARDED, view::Views};
use super::{
    election::Holder,
    endpoints::{Endpoints, reply, text},
    leadership::Role,
    server::Reply,
};
use crate::report::{
    Explanation, Forecast, Subject,
    html::{self, Page, TableQuery},
};

impl Endpoints {
    /// Checks the Host header to prevent DNS rebinding. Without the check, a web page could point its own host name at
    /// loopback and read the dashboard through a forwarded port.
    pub async fn dashboard_on_loopback(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let authority =
            request.headers().get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        let is_local =
            |host: &str| host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        if authority.is_none_or(|authority| is_local(authority.host())) {
            self.dashboard(request).await
        } else {
            text(
                StatusCode::FORBIDDEN,
                "on loopback, the dashboard answers only to localhost or an IP address",
            )
        }
    }

    pub async fn dashboard(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let (path, query) = (request.uri().path(), request.uri().query().unwrap_or_default());
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "the dashboard is read-only");
        } else if path == "/style.css" {
            return reply(StatusCode::OK, "text/css; charset=utf-8", Full::from(html::STYLE));
        }
        let role = self.role.borrow().clone();
        let without_leader = match &role {
            Role::Follower(holder @ Holder { address, .. }) if PAGES.contains(&path) => {
                let (trust, page) = (self.peer_trust.borrow().clone(), format!("{path}?{query}"));
                let cause = match address {
                    None => "its Lease gives no address".into(),
                    Some(address) => match forwarding::fetch(&trust, *address, &page).await {
                        Ok((status, page)) => return html_reply(status, page),
                        Err(cause) => cause,
                    },
                };
                let (pod, namespace) = (holder.pod(), self.context.store.snapshot().own_namespace().clone());
                format!(
                    "This replica follows the leader, {pod}, and cannot reach it: {cause}. Try: kubectl -n {namespace} port-forward pod/{pod} 8081"
                )
            }
            _ => self
                .readiness()
                .err()
                .map_or(NO_LEADER.into(), |cause| format!("This replica is not ready: {cause}.")),
        };
        self.render(path, query, &without_leader, None).await
    }

    /// Answers a follower, on the webhook's port. The page is made on the main runtime, so that no admission waits for it.
    pub async fn dashboard_for_follower(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        if !forwarding::is_from_a_replica(&self.peer_trust.borrow(), request.headers()) {
            return text(
                StatusCode::FORBIDDEN,
                "only plimsoll's own replicas may read the dashboard on this port",
            );
        }
        if !matches!(*self.role.borrow(), Role::Leader { .. }) {
            return text(StatusCode::SERVICE_UNAVAILABLE, "this replica does not lead");
        }
        let (uri, runtime) = (request.uri().clone(), self.main_runtime.clone());
        let rendering = runtime.spawn(async move {
            let (path, query) =
                (uri.path().strip_prefix(FORWARDED).unwrap_or_default(), uri.query().unwrap_or_default());
            let notice = format!(
                "This replica follows the leader, {}, and shows the leader's pages.",
                Holder::own_pod()
            );
            self.render(path, query, NO_LEADER, Some(notice)).await
        });
        rendering.await.unwrap_or_else(|error| text(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
    }

    /// `without_leader` is what to say if this replica does not lead.
    async fn render(&self, path: &str, query: &str, without_leader: &str, notice: Option<String>) -> Reply {
        let (query, role) =
            (form_urlencoded::parse(query.as_bytes()).into_owned().collect(), self.role.borrow().clone());
        let (status, page) = match self.page(path, &query, &role).await {
            Ok(Some(page)) => (StatusCode::OK, page),
            Ok(None) => {
                (StatusCode::SERVICE_UNAVAILABLE, Page::problem("No decisions to show", without_leader))
            }
            Err(cause) => (StatusCode::NOT_FOUND, Page::problem("Not found", &cause)),
        };
        let notices: Vec<_> = self.notices(&role).into_iter().chain(notice).collect();
        html_reply(status, page.render(path, &notices).into())
    }

    /// `None` if only the leader can make the page. An error says what was not found.
    async fn page(
        &self,
        path: &str,
        query: &BTreeMap<String, String>,
        role: &Role,
    ) -> Result<Option<Page>, String> {
        let table_query = TableQuery::from(query);
        if !PAGES.contains(&path) {
            return Err("There is no such page.".into());
        } else if path == "/actions" {
            return Ok(Some(block_in_place(|| Page::actions(&self.context.store.snapshot(), &table_query))));
        }
        let Role::Leader { histories, decisions, .. } = role else { return Ok(None) };
        let Some(view) = self.views.current(&self.context, decisions).await else { return Ok(None) };
        let forecast @ Forecast { cluster, settings, now, .. } = &view.forecast;
        Ok(Some(match path {
            "/" => block_in_place(|| Page::workloads(forecast, &view.overview, &table_query)),
            "/pending" => block_in_place(|| Page::pending(forecast, &table_query)),
            "/nodes" => block_in_place(|| Page::nodes(forecast, &view.overview, &table_query)),
            "/groups" => Page::groups(forecast),
            _ => {
                let subject = query.get("subject").map_or("", String::as_str);
                let subject =
                    Subject::find(cluster, subject, &"default".into()).map_err(|cause| cause.to_string())?;
                let (mut evidence, mut timelines) = Default::default();
                if let Some(vpa) = subject.vpa(cluster) {
                    let Ok(histories) = tokio::time::timeout(HISTORY_LOCK_TIMEOUT, histories.lock()).await
                    else {
                        return Ok(Some(Page::problem(
                            "Busy",
                            "The recommender is using the history. Try again in a moment.",
                        )));
                    };
                    (evidence, timelines) =
                        (histories.evidence(cluster, settings, vpa, *now), histories.timelines(&vpa.key));
                }
                block_in_place(|| {
                    Page::explanation(
                        forecast,
                        &subject,
                        // The page draws the usage, so it needs no latest sample.
                        &Explanation::new(forecast, &subject, &evidence, &[]),
                        &timelines,
                    )
                })
            }
        }))
    }
}

fn html_reply(status: StatusCode, page: Bytes) -> Reply {
    let mut reply = reply(status, "text/html; charset=utf-8", Full::from(page));
    let policy =
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; frame-ancestors 'none'";
    reply.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
    reply.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    reply
}

const PAGES: [&str; 6] = ["/", "/explain", "/pending", "/nodes", "/groups", "/actions"];
const NO_LEADER: &str = "No replica leads yet. Try again in a few seconds.";
/// The recommender holds the history while it saves checkpoints, which takes 15 s of each minute at 15,000 VPAs.
const HISTORY_LOCK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(25);
