//! The page's files, which are built into the binary.

/// A file of the page itself, under its name.
macro_rules! own {
    ($name:literal) => {
        ($name, include_str!(concat!("../page/", $name)))
    };
}

/// A library's script under its name, with the licence that must go with each copy.
macro_rules! library {
    ($name:literal, $licence:literal) => {
        (
            concat!("vendor/", $name),
            concat!(
                "/*",
                include_str!(concat!("../page/vendor/", $licence)),
                "*/",
                include_str!(concat!("../page/vendor/", $name))
            ),
        )
    };
}

const FILES: &[(&str, &str)] = &[
    ("", include_str!("../page/index.html")),
    own!("api.js"),
    own!("chart.js"),
    own!("clients.js"),
    own!("csv.js"),
    own!("curves.js"),
    own!("failures.js"),
    own!("fleet.js"),
    own!("format.js"),
    own!("html.js"),
    own!("icon.svg"),
    own!("lines.js"),
    own!("main.js"),
    own!("metrics.js"),
    own!("plots.js"),
    own!("round.js"),
    own!("run-state.js"),
    own!("runs.js"),
    own!("settings.js"),
    own!("style.css"),
    own!("view.js"),
    own!("vendor/uplot.css"),
    library!("htm.js", "htm.LICENSE"),
    library!("preact.js", "preact.LICENSE"),
    library!("uplot.js", "uplot.LICENSE"),
];

/// The content type and the text of the file at a request's `path`.
pub(crate) fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let (name, text) = FILES.iter().find(|(name, _)| path.strip_prefix('/') == Some(name))?;
    let kind = match name.rsplit('.').next() {
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/html; charset=utf-8",
    };
    Some((kind, text))
}
