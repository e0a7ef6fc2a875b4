//! The response for each path: the page's files, its JSON, and `/metrics`.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Bytes;
use redpoll_run::watch::RunOverview;
use redpoll_sys::process::lock;
use serde_json::json;

use crate::http_error::HttpError;
use crate::runs::Runs;
use crate::{Sources, auth, metrics, page_data, page_files, pooled};

const TEXT: &str = "text/plain; charset=utf-8";

/// Only the page's own files may run or load, even if a client's name holds markup.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// A content type and a body.
type RouteResult = Result<(&'static str, Bytes), HttpError>;

pub(crate) struct Routes {
    pub(crate) token: Option<String>,
    runs: Option<Runs>,
    sources: Sources,
    last_poll: Mutex<Option<Instant>>,
}

impl Routes {
    pub(crate) fn new(mut sources: Sources, token: Option<String>) -> Self {
        Self {
            token,
            runs: sources.runs.take().map(Runs::new),
            sources,
            last_poll: Mutex::default(),
        }
    }

    /// When a page last asked for the list of runs.
    pub(crate) fn last_poll(&self) -> Option<Instant> {
        *lock(&self.last_poll)
    }

    pub(crate) async fn answer(self: Arc<Self>, request: Parts) -> Response<Full<Bytes>> {
        let (status, (kind, body)) = match self.route(request).await {
            Ok(found) => (StatusCode::OK, found),
            Err(HttpError(status, why)) => (status, (TEXT, why.into())),
        };
        let mut response = Response::new(Full::new(body));
        *response.status_mut() = status;
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        let challenge =
            (status == StatusCode::UNAUTHORIZED).then_some((header::WWW_AUTHENTICATE, "Bearer"));
        let headers = headers.into_iter().chain(challenge);
        response
            .headers_mut()
            .extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }

    async fn route(self: Arc<Self>, request: Parts) -> RouteResult {
        if ![Method::GET, Method::HEAD].contains(&request.method) {
            return Err(HttpError(StatusCode::METHOD_NOT_ALLOWED, "this can only be read".into()));
        }
        if let Some((kind, text)) = page_files::find(request.uri.path()) {
            return Ok((kind, Bytes::from_static(text.as_bytes())));
        }
        auth::check(self.token.as_deref(), &request.headers)?;
        tokio::task::spawn_blocking(move || self.data(&request.uri)).await?
    }

    fn overviews(&self) -> BTreeMap<String, RunOverview> {
        self.runs.as_ref().map(Runs::overviews).unwrap_or_default()
    }

    fn data(&self, uri: &http::Uri) -> RouteResult {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<_, _> = query.collect();
        let round = query.get("round").and_then(|text| text.parse().ok()).unwrap_or(0);
        let run = || {
            let named = self.runs.as_ref().zip(query.get("run"));
            named.and_then(|(runs, name)| runs.get(name)).ok_or(HttpError::missing("run"))
        };
        let json = match uri.path() {
            "/metrics" => {
                let runs = self.overviews();
                let fleet = self.sources.fleet.as_ref().filter(|_| !withhold_the_fleet(&runs));
                let text = metrics::text(&runs, fleet.map(|ask| ask()))?;
                return Ok((prometheus::TEXT_FORMAT, text.into()));
            }
            "/api/runs" => {
                *lock(&self.last_poll) = Some(Instant::now());
                let row = |(name, run): (String, _)| page_data::row(&name, &run);
                let rows: Vec<_> = self.overviews().into_iter().map(row).collect();
                json!({"runs": self.runs.is_some().then_some(rows), "has_fleet": self.sources.fleet.is_some()}).to_string()
            }
            "/api/curves" => {
                let after = query.get("after").map(|stamp| &**stamp);
                page_data::curves(lock(&run()?.history).records()?, after).to_string()
            }
            "/api/round" => {
                let run = run()?;
                let mut history = lock(&run.history);
                let line = history.line(round)?.ok_or(HttpError::missing("round"))?;
                let plots = json!(pooled::plots(&mut history, round)?);
                format!(r#"{{"line":{line},"plots":{plots}}}"#)
            }
            "/api/fleet" => {
                let ask = self.sources.fleet.as_ref().ok_or(HttpError::missing("fleet"))?;
                match ask() {
                    _ if withhold_the_fleet(&self.overviews()) => {
                        json!({"is_withheld": true}).to_string()
                    }
                    Ok(summary) => serde_json::to_string(&summary)?,
                    Err(why) => json!({"error": why.to_string()}).to_string(),
                }
            }
            _ => return Err(HttpError::missing("page")),
        };
        Ok(("application/json", json.into()))
    }
}

/// While a private run is running, the leases would show which clients it has picked.
fn withhold_the_fleet(runs: &BTreeMap<String, RunOverview>) -> bool {
    runs.values().any(|run| run.is_private && run.may_be_running())
}
