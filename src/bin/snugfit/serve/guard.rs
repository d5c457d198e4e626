//! Decides who gets an answer. Every request passes through here.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use snugfit::Error;

use super::Shared;
use super::failure::{Failure, Result};

const KEY_VARIABLE: &str = "SNUGFIT_API_KEY";
/// What needs no key: a balancer's probe, and the page that asks for one.
const OPEN_PATHS: [&str; 3] = ["/", "/health", "/v1/health"];

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Guard {
    /// Clients must send this key; can be repeated [default: $SNUGFIT_API_KEY, which other users cannot see]
    #[arg(long = "api-key", value_name = "KEY", allow_hyphen_values = true)]
    keys: Vec<String>,
    /// Serve an address that is not loopback without a key
    #[arg(long, conflicts_with = "keys")]
    no_api_key: bool,
    /// Let pages of this origin call the server, such as http://localhost:5173, or * for all; can be repeated
    #[arg(long = "allow-origin", value_name = "ORIGIN")]
    origins: Vec<String>,
    /// On loopback, also answer to this host name, as a proxy may send it; can be repeated
    #[arg(long = "allow-host", value_name = "NAME")]
    hosts: Vec<String>,
    #[arg(skip)]
    on_loopback: bool,
}

impl Guard {
    /// Completes the options, and refuses those that would leave the server open by accident.
    pub fn for_address(mut self, address: IpAddr) -> snugfit::Result<Self> {
        if self.keys.is_empty() && !self.no_api_key {
            self.keys.extend(std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned()));
        }
        self.on_loopback = address.to_canonical().is_loopback();
        if self.keys.iter().any(|key| key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Error::Invalid(
                "an API key is empty or malformed\n  use printable ASCII, without spaces".into(),
            ));
        }
        if !self.on_loopback && self.keys.is_empty() && !self.no_api_key {
            return Err(Error::Invalid(format!(
                "anyone who can reach {address} could use the server\n  \
                 set a key with --api-key or {KEY_VARIABLE}, or accept that with --no-api-key"
            )));
        }
        Ok(self)
    }

    /// A page can have its own name resolve to loopback, and would then count as the same origin.
    fn allows_host(&self, host: &str) -> bool {
        let Ok(authority) = host.parse::<Authority>() else { return false };
        let name = authority.host();
        name.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.to_canonical().is_loopback())
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|each| each.eq_ignore_ascii_case(name))
    }

    fn lists_origin(&self, origin: &str) -> bool {
        self.origins.iter().any(|each| each == "*" || each.trim_end_matches('/').eq_ignore_ascii_case(origin))
    }

    fn check(&self, request: &Request) -> Result<()> {
        let headers = request.headers();
        let host = text(headers, header::HOST);
        let forbid = |message| Err(Failure::new(StatusCode::FORBIDDEN, message));
        if self.on_loopback && host.is_some_and(|host| !self.allows_host(host)) {
            return forbid("this server does not answer to that host name\n  start it with --allow-host NAME");
        }
        let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, rest)| Some(rest) == host);
        if text(headers, header::ORIGIN).is_some_and(|origin| !is_own(origin) && !self.lists_origin(origin)) {
            return forbid("pages of that origin may not call this server\n  start it with --allow-origin ORIGIN");
        }
        let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let mut sent = bearer.into_iter().chain(text(headers, HeaderName::from_static("x-api-key")));
        // A browser sends no key with its preflight.
        let is_open =
            self.keys.is_empty() || request.method() == Method::OPTIONS || OPEN_PATHS.contains(&request.uri().path());
        if is_open || sent.any(|sent| self.keys.iter().any(|key| same_secret(key, sent))) {
            return Ok(());
        }
        let message = "the API key is missing or wrong\n  send it as `Authorization: Bearer KEY` or as `x-api-key`";
        Err(Failure::new(StatusCode::UNAUTHORIZED, message))
    }
}

/// A header's value. One that is not ASCII counts as empty, and so matches nothing.
fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// Takes as long wherever the two differ.
fn same_secret(key: &str, sent: &str) -> bool {
    let difference = key.bytes().zip(sent.bytes()).fold(0, |all, (a, b)| std::hint::black_box(all | a ^ b));
    key.len() == sent.len() && difference == 0
}

pub async fn admit(State(server): Shared, request: Request, next: Next) -> Response {
    let (guard, headers) = (&server.guard, request.headers());
    let is_anthropic = request.uri().path().contains("/messages") || headers.contains_key("anthropic-version");
    let origin = headers
        .get(header::ORIGIN)
        .filter(|origin| origin.to_str().is_ok_and(|each| guard.lists_origin(each)))
        .cloned();
    let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let mut response = match guard.check(&request) {
        Err(failure) => failure.into_response(),
        Ok(()) if request.method() == Method::OPTIONS => {
            let allowed =
                [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, "600")];
            (StatusCode::NO_CONTENT, allowed, asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]), ())
                .into_response()
        }
        Ok(()) => next.run(request).await,
    };
    if let Some(failure) = response.extensions_mut().remove::<Failure>() {
        *response.body_mut() =
            if is_anthropic { failure.for_anthropic() } else { failure.for_openai() }.to_string().into();
        response.headers_mut().remove(header::CONTENT_LENGTH);
        response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    let status = response.status();
    let extra = [
        (header::X_CONTENT_TYPE_OPTIONS, Some("nosniff")),
        (header::VARY, Some("origin")),
        (header::RETRY_AFTER, (status == StatusCode::TOO_MANY_REQUESTS).then_some("1")),
        (header::WWW_AUTHENTICATE, (status == StatusCode::UNAUTHORIZED).then_some("Bearer")),
    ];
    let headers = response.headers_mut();
    headers.extend(extra.into_iter().filter_map(|(name, value)| Some((name, HeaderValue::from_static(value?)))));
    headers.extend(origin.map(|origin| (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)));
    *server.metrics.lock().responses.entry(status.as_u16()).or_default() += 1;
    response
}
