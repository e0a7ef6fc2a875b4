//! The response for each path: the page's files, its JSON, and `/metrics`.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Bytes;
use redpoll_fleet::Summary;
use redpoll_sys::process::lock;
use serde_json::json;

use crate::http_error::HttpError;
use crate::runs::Runs;
use crate::{Sources, auth, metrics};

const TEXT: &str = "text/plain; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Only the page's own files may run or load, even if a client's name holds markup.
const POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const FILES: [(&str, &str, &str); 10] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/icon.svg", "image/svg+xml", include_str!("../page/icon.svg")),
    ("/style.css", STYLE, include_str!("../page/style.css")),
    ("/main.js", SCRIPT, include_str!("../page/main.js")),
    ("/common.js", SCRIPT, include_str!("../page/common.js")),
    ("/curves.js", SCRIPT, include_str!("../page/curves.js")),
    ("/round.js", SCRIPT, include_str!("../page/round.js")),
    ("/fleet.js", SCRIPT, include_str!("../page/fleet.js")),
    ("/uplot.css", STYLE, include_str!("../page/uplot/uPlot.min.css")),
    (
        "/uplot.js",
        SCRIPT,
        concat!(
            "/*",
            include_str!("../page/uplot/LICENSE"),
            "*/",
            include_str!("../page/uplot/uPlot.iife.min.js")
        ),
    ),
];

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

    pub(crate) fn was_polled_within(&self, time: Duration) -> bool {
        lock(&self.last_poll).is_some_and(|last_poll| last_poll.elapsed() < time)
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
        if let Some((_, kind, text)) = FILES.iter().find(|(path, ..)| *path == request.uri.path()) {
            return Ok((kind, Bytes::from_static(text.as_bytes())));
        }
        auth::check(self.token.as_deref(), &request.headers)?;
        tokio::task::spawn_blocking(move || self.data(&request.uri)).await?
    }

    fn fleet(&self) -> Option<redpoll_fleet::Result<Summary>> {
        self.sources.fleet.as_ref().map(|ask| ask())
    }

    fn data(&self, uri: &http::Uri) -> RouteResult {
        let query = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes());
        let query: HashMap<_, _> = query.collect();
        let number = |name| query.get(name).and_then(|text| text.parse().ok());
        let run = || {
            let named = self.runs.as_ref().zip(query.get("run"));
            named.and_then(|(runs, name)| runs.get(name)).ok_or(HttpError::missing("run"))
        };
        let json = match uri.path() {
            "/metrics" => {
                let runs = self.runs.as_ref().map(Runs::list).unwrap_or_default();
                return Ok((prometheus::TEXT_FORMAT, metrics::text(&runs, self.fleet())?.into()));
            }
            "/api/runs" => {
                *lock(&self.last_poll) = Some(Instant::now());
                let runs = self
                    .runs
                    .as_ref()
                    .map(|runs| runs.list().iter().map(|run| run.to_json()).collect::<Vec<_>>());
                json!({"runs": runs, "has_fleet": self.sources.fleet.is_some()}).to_string()
            }
            "/api/curves" => run()?.curves(number("after"))?.to_string(),
            "/api/round" => run()?.round(number("round").unwrap_or(0))?,
            "/api/fleet" => match self.fleet().ok_or(HttpError::missing("fleet"))? {
                Ok(summary) => serde_json::to_string(&summary)?,
                Err(why) => json!({"error": why.to_string()}).to_string(),
            },
            _ => return Err(HttpError::missing("page")),
        };
        Ok(("application/json", json.into()))
    }
}
