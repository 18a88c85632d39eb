//! Verifies AWS Signature Version 4 on a request that an S3 client has sent to us.

use std::time::{Duration, SystemTime};

use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use aws_sigv4::sign::v4::SigningParams;
use chrono::NaiveDateTime;
use icelock_base::{Digest, clock};
use percent_encoding::percent_decode_str;
use ureq::http::request::Parts;

use crate::http::url_encode;

/// S3 itself allows this much between a request's time and its own.
const MAX_SKEW: Duration = Duration::from_secs(15 * 60);

/// A request without a body, and what its `Authorization` header claims.
pub struct SignedRequest<'a> {
    request: &'a Parts,
    pub access_key: &'a str,
    region: &'a str,
    signed_headers: &'a str,
    signature: &'a str,
}

impl<'a> SignedRequest<'a> {
    /// Returns `None` if the request has no such signature.
    pub fn parse(request: &'a Parts) -> Option<Self> {
        let fields = header(request, "authorization")?.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |name: &str| {
            fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name))
        };

        // The credential is ACCESS_KEY/DATE/REGION/s3/aws4_request.
        let mut credential = field("Credential=")?.split('/');
        Some(Self {
            request,
            access_key: credential.next()?,
            region: credential.nth(1)?,
            signed_headers: field("SignedHeaders=")?,
            signature: field("Signature=")?,
        })
    }

    pub fn session_token(&self) -> Option<&'a str> {
        header(self.request, "x-amz-security-token").filter(|token| !token.is_empty())
    }

    /// Returns whether this key has signed the request, and did so lately.
    pub fn is_signed_with(&self, secret_key: &str) -> bool {
        self.expected_signature(secret_key)
            .is_some_and(|expected| Digest::of(expected) == Digest::of(self.signature))
    }

    fn expected_signature(&self, secret_key: &str) -> Option<String> {
        let request = self.request;
        let time = NaiveDateTime::parse_from_str(header(request, "x-amz-date")?, "%Y%m%dT%H%M%SZ");
        let time = time.ok()?.and_utc();
        if (clock::now() - time).abs().to_std().ok()? > MAX_SKEW {
            return None;
        }

        // A client signs the path in its canonical form, and may send some characters unescaped.
        let canonical = |part| url_encode(&percent_decode_str(part).decode_utf8_lossy());
        let path = Vec::from_iter(request.uri.path().split('/').map(canonical)).join("/");
        let query = request.uri.query().unwrap_or_default();
        let url = format!("http://{}{path}?{query}", header(request, "host")?);

        let mut headers = Vec::new();
        for name in self.signed_headers.split(';') {
            for value in request.headers.get_all(name) {
                headers.push((name, value.to_str().ok()?));
            }
        }
        let body = match header(request, "x-amz-content-sha256") {
            Some(digest) => SignableBody::Precomputed(digest.to_owned()),
            None => SignableBody::empty(),
        };
        let signable =
            SignableRequest::new(request.method.as_str(), &url, headers.into_iter(), body);

        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.excluded_headers = None;
        let identity = aws_credential_types::Credentials::new(
            self.access_key,
            secret_key,
            None,
            None,
            "icelock",
        )
        .into();
        let parameters = SigningParams::builder()
            .identity(&identity)
            .region(self.region)
            .name("s3")
            .time(SystemTime::from(time))
            .settings(settings)
            .build();
        let (_, signature) = sign(signable.ok()?, &parameters.ok()?.into())
            .ok()?
            .into_parts();
        Some(signature)
    }
}

fn header<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}
