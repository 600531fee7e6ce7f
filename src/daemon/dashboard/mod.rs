//! The read-only dashboard's routes, and the fetching of each page's data. `report::html` renders the pages.

mod view;

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use http_body_util::Full;
use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, HeaderValue},
    http::uri::Authority,
};
use tokio::{task::block_in_place, time::timeout};

pub use self::view::Views;
use super::{
    endpoints::{Endpoints, reply, text},
    leadership::Role,
    server::Reply,
};
use crate::{
    api::{self, Checkpoint, Vpa},
    cluster::{Kind, StandBy},
    feed,
    recommend::{Evidence, Histories},
    report::{
        Explanation, Forecast, Subject,
        html::{self, Page, TableQuery},
    },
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
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "the dashboard is read-only");
        } else if request.uri().path() == "/style.css" {
            return reply(StatusCode::OK, "text/css; charset=utf-8", Full::from(html::STYLE));
        }
        let query = form_urlencoded::parse(request.uri().query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        let role = self.role.borrow().clone();
        let (status, page) = match self.page(request.uri().path(), &query, &role).await {
            Ok(page) => (StatusCode::OK, page),
            Err((status, cause)) => {
                (status, Page::problem(status.canonical_reason().unwrap_or_default(), &cause))
            }
        };
        let mut reply =
            reply(status, "text/html; charset=utf-8", Full::from(page.render(&self.notices(&role))));
        let policy =
            "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; frame-ancestors 'none'";
        reply.headers_mut().insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(policy));
        reply.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        reply
    }

    async fn page(
        &self,
        path: &str,
        query: &BTreeMap<String, String>,
        role: &Role,
    ) -> Result<Page, (StatusCode, String)> {
        if !["/", "/explain", "/pending", "/nodes", "/groups", "/actions"].contains(&path) {
            return Err((StatusCode::NOT_FOUND, "There is no such page.".into()));
        } else if path == "/actions" {
            return Ok(block_in_place(|| {
                Page::actions(&self.context.store.snapshot().history(), &query.into())
            }));
        }
        let unready = || {
            (
                StatusCode::SERVICE_UNAVAILABLE,
                self.readiness().err().map(|cause| cause.to_string()).unwrap_or_default(),
            )
        };
        let view = self.views.current(&self.context).await.ok_or_else(unready)?;
        let (forecast, table_query) = (&view.forecast, TableQuery::from(query));
        Ok(match path {
            "/" => block_in_place(|| Page::workloads(forecast, &view.rows, &table_query)),
            "/pending" => block_in_place(|| Page::pending(forecast, &table_query)),
            "/nodes" => block_in_place(|| Page::nodes(forecast, &table_query)),
            "/groups" => Page::groups(forecast),
            _ => {
                let subject_text = query.get("subject").map_or("", String::as_str);
                let subject = Subject::find(&forecast.cluster, subject_text, &"default".into());
                let subject = subject.map_err(|cause| (StatusCode::NOT_FOUND, cause.to_string()))?;
                let evidence = match subject.vpa(&forecast.cluster) {
                    Some(vpa) => self.evidence(forecast, vpa, role).await,
                    None => Vec::new(),
                };
                block_in_place(|| Page::explanation(&Explanation::new(forecast, &subject, &evidence)))
            }
        })
    }

    /// Uses the recommender's in-memory history if this replica leads and the history is not locked for long. Otherwise
    /// it reads the checkpoints.
    async fn evidence(
        &self,
        Forecast { cluster, settings, now, .. }: &Forecast,
        vpa: &Vpa,
        role: &Role,
    ) -> Vec<Evidence> {
        if let Role::Leader { histories, .. } = role
            && let Ok(histories) = timeout(HISTORY_LOCK_TIMEOUT, histories.lock()).await
        {
            return histories.evidence(cluster, settings, vpa, *now);
        }
        let mut histories = Histories::default();
        let restore_own = |json: &str| {
            let own = api::from_json::<Checkpoint>(json)
                .ok()
                .filter(|checkpoint| checkpoint.history_id.vpa == vpa.key);
            own.iter().for_each(|checkpoint| _ = histories.restore(checkpoint, &settings.recommender, *now));
        };
        if let Err(error) =
            feed::read_checkpoints(&self.context.client, Some(&vpa.key.namespace), restore_own).await
        {
            tracing::warn!(%error, "the dashboard cannot read checkpoints");
        }
        histories.evidence(cluster, settings, vpa, *now)
    }

    /// The banners shown on every page.
    fn notices(&self, role: &Role) -> Vec<String> {
        let namespace = self.context.store.snapshot().own_namespace().clone();
        let leader = match role {
            Role::Leader { .. } => None,
            Role::Candidate => Some("This replica does not lead, and knows of no leader.".into()),
            Role::Follower(holder) => {
                let pod = holder.rsplit_once('_').map_or(&**holder, |(pod, _)| pod);
                Some(format!(
                    "This replica follows the leader, {pod}, which has the latest usage: \
                     kubectl -n {namespace} port-forward pod/{pod} 8081"
                ))
            }
        };
        let stale = self.context.store.live(Kind::CORE).err();
        let stale = stale.map(|cause| format!("What is shown may be out of date: {cause}."));
        let now = jiff::Timestamp::now();
        let stand_by = self
            .context
            .settings()
            .and_then(|settings| self.context.store.snapshot().reason_not_to_change_nodes(&settings, now));
        let stand_by = stand_by.map(|cause| match cause {
            StandBy::DryRun => format!("{cause}, so nothing shown here is carried out."),
            StandBy::ClusterAutoscaler(_) => format!("{cause}, so plimsoll adds and removes no node."),
        });
        [leader, stale, stand_by].into_iter().flatten().collect()
    }
}

const HISTORY_LOCK_TIMEOUT: Duration = Duration::from_secs(1);
