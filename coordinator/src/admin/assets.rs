//! The dashboard's files, compiled into the program.

use axum::{Router, http::header::CONTENT_TYPE, routing::get};

macro_rules! files {
    ($($kind:literal: $($path:literal)*;)*) => {
        [$($(($path, $kind, include_str!(concat!("../../dashboard", $path))),)*)*]
    };
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let files = files! {
        "text/html; charset=utf-8": "/index.html";
        "image/svg+xml": "/icon.svg";
        "text/css; charset=utf-8": "/base.css" "/parts.css";
        "text/javascript; charset=utf-8":
            "/api.js" "/chart.js" "/dialog.js" "/dom.js" "/format.js" "/main.js" "/widgets.js"
            "/pages/audit.js" "/pages/locks.js" "/pages/overview.js" "/pages/transaction.js"
            "/pages/transactions.js" "/pages/undo.js";
    };
    files.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path.trim_end_matches("index.html"), get(([(CONTENT_TYPE, kind)], text)))
    })
}
