//! The hub's HTTP interface.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::cache::home;
use super::{Listed, Listing, is_hash, variable};
use crate::error::{Error, Result};
use crate::file::places::path_variable;

const MAX_REDIRECTS: usize = 8;
/// Pages of a listing, which hold 1,000 files each.
const MAX_PAGES: usize = 100;
const CONNECT: Duration = Duration::from_secs(15);
/// How long a server may stay silent, unless `HF_HUB_DOWNLOAD_TIMEOUT` gives other seconds.
const SILENCE: Duration = Duration::from_secs(60);

/// Requests for one repository.
pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    repo: String,
}

impl Client {
    pub(super) fn new(repo: &str) -> Result<Self> {
        let set = |value: String| ["1", "ON", "YES", "TRUE"].contains(&value.to_ascii_uppercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(set) {
            return Err(Error::Hub(format!(
                "{repo} is no file or folder here, its weights are not in the Hugging Face cache, and HF_HUB_OFFLINE \
                 is set\n  check the name, or unset HF_HUB_OFFLINE to download it"
            )));
        }
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is quick to build for every target")]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok()).filter(|&s| s > 0);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("snugfit/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT))
            .timeout_per_read(Some(seconds.map_or(SILENCE, |seconds| Duration::from_secs(seconds.into()))));
        let token_file = || path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
        let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(token_file()?).ok());
        Ok(Self {
            agent: config.build().new_agent(),
            endpoint: variable("HF_ENDPOINT")
                .as_deref()
                .unwrap_or("https://huggingface.co")
                .trim_end_matches('/')
                .into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            repo: repo.into(),
        })
    }

    /// The files of the main branch.
    pub(super) fn listing(&self) -> Result<Listing> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        #[derive(Deserialize)]
        struct Item {
            r#type: String,
            path: String,
            oid: String,
            #[serde(default)]
            size: u64,
            lfs: Option<Large>,
            #[serde(rename = "xetHash")]
            xet_hash: Option<String>,
        }
        #[derive(Deserialize)]
        struct Large {
            oid: String,
        }

        let api = format!("{}/api/models/{}", self.endpoint, self.repo);
        let Revision { sha } = self.json(self.get(format!("{api}/revision/main"), None)?)?;
        if !is_hash(&sha) {
            return Err(self.failed("the commit that it names is not a hash"));
        }
        let (mut files, mut next) = (BTreeMap::new(), Some(format!("{api}/tree/{sha}?recursive=true&expand=false")));
        for _ in 0..MAX_PAGES {
            let Some(url) = next else { return Ok(Listing::new(sha, files)) };
            let response = self.get(url, None)?;
            let link =
                header(&response, "link").and_then(|links| links.split(',').find(|link| link.contains("rel=\"next\"")));
            next = link.and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.to_owned()));
            for Item { r#type, path, oid, size, lfs, xet_hash } in self.json::<Vec<Item>>(response)? {
                // A gated repository lists its files to all, with stars for their hashes.
                if lfs.as_ref().is_some_and(|large| large.oid.starts_with('*')) {
                    return Err(self.gated());
                }
                let (lfs_sha256, lfs_size) = lfs.map(|large| (large.oid, size)).unzip();
                let listed = Listed { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash };
                files.extend((r#type == "file").then_some((path, listed)));
            }
        }
        Err(self.failed(format_args!("its listing has more than {MAX_PAGES} pages")))
    }

    /// A stream of these bytes of a file. It ends early if the connection does.
    pub(super) fn fetch(&self, commit: &str, name: &str, range: Range<u64>) -> Result<impl Read + use<>> {
        let escape = |byte: u8| match byte {
            b'-' | b'.' | b'_' | b'/' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
            _ => format!("%{byte:02X}"),
        };
        let path: String = name.bytes().map(escape).collect();
        let response = self.get(format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.repo), Some(&range))?;
        let expected = format!("bytes {}-", range.start);
        let skip = match response.status().as_u16() {
            206 if header(&response, "content-range").is_some_and(|sent| sent.starts_with(&expected)) => 0,
            206 => return Err(self.failed(format_args!("it sent another part of {name} than was asked for"))),
            _ => range.start,
        };
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(skip), &mut io::sink()).map_err(|cause| self.failed(cause))?;
        Ok(body.take(range.end - range.start))
    }

    /// Follows redirects by itself, to give the token to the endpoint's own scheme, host and port alone.
    fn get(&self, mut url: String, range: Option<&Range<u64>>) -> Result<Response<Body>> {
        for _ in 0..=MAX_REDIRECTS {
            let here = origin(&url).ok_or_else(|| self.failed("an address does not start with https:// or http://"))?;
            if self.endpoint.starts_with("https:") && !here.starts_with("https:") {
                return Err(self.failed("it redirects to an address without encryption"));
            }
            let mut request = self.agent.get(&url);
            if let Some(token) = self.token.as_ref().filter(|_| origin(&self.endpoint).as_ref() == Some(&here)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = request.call().map_err(|cause| self.failed(cause))?;
            url = match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (300..=399, Some(path)) if path.starts_with('/') => here + path,
                (300..=399, Some(url)) => url.into(),
                _ if header(&response, "x-error-code") == Some("GatedRepo") => return Err(self.gated()),
                (status @ (401 | 403 | 404), _) if range.is_none() => {
                    return Err(Error::Hub(format!(
                        "{} is no file or folder here, and no model at {} (HTTP {status})\n  \
                         check the spelling; for a private model, set HF_TOKEN to a token that may read it",
                        self.repo, self.endpoint
                    )));
                }
                (401 | 403, _) => return Err(self.gated()),
                _ => return Err(self.failed(format_args!("HTTP {}", response.status()))),
            };
        }
        Err(self.failed(format_args!("more than {MAX_REDIRECTS} redirects")))
    }

    fn json<T: DeserializeOwned>(&self, mut response: Response<Body>) -> Result<T> {
        let bytes = response.body_mut().read_to_vec().map_err(|cause| self.failed(cause))?;
        serde_json::from_slice(&bytes).map_err(|cause| self.failed(format_args!("its answer is not a hub's ({cause})")))
    }

    pub(super) fn failed(&self, cause: impl std::fmt::Display) -> Error {
        let Self { repo, endpoint, .. } = self;
        Error::Hub(format!(
            "cannot fetch {repo} from {endpoint}: {cause}\n  \
             check the connection and try again, and a download resumes; if a local file was meant, there is none"
        ))
    }

    fn gated(&self) -> Error {
        let Self { repo, endpoint, .. } = self;
        Error::Hub(format!(
            "access to {repo} is restricted\n  ask for it at {endpoint}/{repo}, and set HF_TOKEN to your token"
        ))
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme_str()?, uri.authority()?))
}
