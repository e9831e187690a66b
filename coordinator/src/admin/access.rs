//! Who may use the API, and what keeps other sites from using it through an admin's browser.
//!
//! The token travels only in the `Authorization` header, which a browser never adds by itself, and no
//! answer allows another origin. Refusing cross-site requests outright is a second wall behind that.

use axum::{
    extract::{FromRequestParts, Request, State},
    http::{HeaderMap, HeaderValue, header, request::Parts},
    middleware::Next,
    response::Response,
};

use super::{
    Admin,
    error::{ApiError, Code},
    model::Role,
};

const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";

/// Lets a request through only with a token, and notes the token's [`Role`] on it.
pub async fn authenticate(
    State(admin): State<Admin>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let headers = request.headers();
    if is_cross_site(headers) {
        return Err(Code::Forbidden.because("the API answers no request that another site's page makes"));
    }
    let authorization =
        headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let Some((_, token)) = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")) else {
        return Err(
            Code::Unauthorized.because("send an admin or viewer token, as `Authorization: Bearer TOKEN`")
        );
    };
    let role = if admin.security.admin_tokens.accepts(token) {
        Role::Admin
    } else if admin.security.viewer_tokens.accepts(token) {
        Role::Viewer
    } else {
        return Err(Code::Unauthorized.because("that is not one of this node's admin or viewer tokens"));
    };
    request.extensions_mut().insert(role);
    Ok(next.run(request).await)
}

/// A browser's own word comes first, since a reverse proxy may have rewritten `Host`.
fn is_cross_site(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value: &HeaderValue| value.to_str().unwrap_or_default());
    match (text("sec-fetch-site"), text("origin")) {
        (Some(site), _) => !["same-origin", "none"].contains(&site),
        (None, Some(origin)) => origin.split_once("://").is_none_or(|(_, host)| Some(host) != text("host")),
        (None, None) => false,
    }
}

/// A handler that takes this is closed to viewers.
pub struct AdminOnly;

impl<S: Sync> FromRequestParts<S> for AdminOnly {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        match parts.extensions.get() {
            Some(Role::Admin) => Ok(Self),
            _ => Err(Code::Forbidden
                .because("a viewer token changes nothing and sees no row values; use an admin token")),
        }
    }
}

/// Goes on every answer.
pub async fn harden(mut response: Response) -> Response {
    for (name, value) in [
        ("content-security-policy", CONTENT_SECURITY_POLICY),
        ("cache-control", "no-store"),
        ("cross-origin-opener-policy", "same-origin"),
        ("cross-origin-resource-policy", "same-origin"),
        ("referrer-policy", "no-referrer"),
        ("x-content-type-options", "nosniff"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
