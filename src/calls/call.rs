//! One request, in a form that can be read, changed and sent more than once.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header, request::Parts};
use serde_json::Value;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{
    buffer::Upload, client::WriteFence, client_connection::CallOrigin, read_request::ReadRequest, waits::Waits,
};
use crate::{
    argo::{
        Code, Doc, Encoding, Key, Protocol, Status, caller,
        framing::{self, Content, Framing},
        keys,
        methods::{self, Change, Resource, Rpc, Stream},
        protobuf, unary,
    },
    backend::{Dispatched, MayBeLarge, Payload},
    base::{Body, BoxError, Fault},
};

/// What a create or update carries: field 1 in gRPC, the body in REST.
pub const OBJECT: Key = Key(1, "object");
const GRPC_TIMEOUT: &str = "grpc-timeout";
const DEADLINE_MARGIN: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub struct Call {
    pub protocol: Protocol,
    pub rpc: Rpc,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub deadline: Option<Instant>,
    pub origin: CallOrigin,
    /// Once this is cancelled, the call is not sent any more.
    pub withdrawn: Option<CancellationToken>,
    pub dispatched: Option<Dispatched>,
    pub waits: Waits,
    pub fence: Option<Arc<dyn WriteFence>>,
    upload: Upload,
    name_in_path: Option<String>,
}

impl Call {
    /// The path must be without any root path.
    pub async fn receive(mut head: Parts, body: Body, origin: CallOrigin) -> Result<Self, BoxError> {
        let protocol = Protocol::of(head.version, &head.headers);
        let (rpc, name_in_path) = match protocol {
            Protocol::Rest => methods::of_rest(&head.method, head.uri.path()),
            _ => (methods::of_grpc(head.uri.path()), None),
        };
        let deadline = head
            .headers
            .remove(GRPC_TIMEOUT)
            .as_ref()
            .and_then(parse_timeout)
            .and_then(|left| Instant::now().checked_add(left));
        let upload = Upload::receive(body, !matches!(rpc, Rpc::OpenRead | Rpc::Unknown)).await?;
        Ok(Self {
            protocol,
            rpc,
            method: head.method,
            uri: head.uri,
            headers: head.headers,
            deadline,
            origin,
            withdrawn: None,
            dispatched: None,
            waits: if rpc.is_safe_to_repeat() { Waits::default() } else { Waits::tallied() },
            fence: None,
            upload,
            name_in_path,
        })
    }

    /// Only good for making reads with that token.
    pub fn of_token(token: Option<&str>) -> Self {
        let token = token.and_then(|token| HeaderValue::from_str(token).ok());
        Self {
            protocol: Protocol::Grpc,
            rpc: Rpc::Read,
            method: Method::POST,
            uri: Uri::default(),
            headers: token.map(|token| (caller::TOKEN, token)).into_iter().collect(),
            deadline: None,
            origin: CallOrigin::default(),
            withdrawn: None,
            dispatched: None,
            waits: Waits::default(),
            fence: None,
            upload: Upload::whole(Bytes::new()),
            name_in_path: None,
        }
    }

    /// A read with this call's credentials and deadline, whose reply has this call's encoding.
    pub fn reading(&self, read: &ReadRequest) -> Self {
        let arguments = read.arguments.iter().filter(|(_, value)| !value.is_empty());
        let (protocol, method, uri, headers, body, name_in_path) = if self.protocol == Protocol::Rest {
            let name = read.arguments.first().filter(|_| read.rest.contains("{}")).map(|(_, name)| name.clone());
            let escaped = percent_encoding::utf8_percent_encode(
                name.as_deref().unwrap_or_default(),
                percent_encoding::NON_ALPHANUMERIC,
            );
            let mut query = form_urlencoded::Serializer::new(String::new());
            query.extend_pairs(arguments.skip(usize::from(name.is_some())).map(|(key, value)| (key.1, value)));
            let uri = format!("/api/v1/{}?{}", read.rest.replace("{}", &escaped.to_string()), query.finish());
            (Protocol::Rest, Method::GET, uri, caller::credentials(&self.headers), Bytes::new(), name)
        } else {
            let mut message = Vec::new();
            arguments.for_each(|(key, value)| protobuf::put_bytes(&mut message, key.0, value.as_bytes()));
            (
                Protocol::Grpc,
                Method::POST,
                read.grpc.to_owned(),
                unary::headers(caller::as_metadata(&self.headers)),
                framing::grpc_frame(&message),
                None,
            )
        };
        let rpc = match methods::of_grpc(read.grpc) {
            stream @ Rpc::Stream(_) => stream,
            _ => Rpc::Read,
        };
        let upload = Upload::whole(body);
        Self {
            protocol,
            rpc,
            method,
            uri: uri.parse().unwrap_or_default(),
            headers,
            deadline: self.deadline,
            origin: CallOrigin::default(),
            withdrawn: None,
            dispatched: None,
            waits: self.waits.clone(),
            fence: None,
            upload,
            name_in_path,
        }
    }

    /// Just short of the deadline, so that the client hears the cause from us rather than a bare timeout.
    pub fn answer_by(&self) -> Option<Instant> {
        self.deadline.map(|at| at.checked_sub(DEADLINE_MARGIN).unwrap_or(at))
    }

    /// The CLI begins with this call, and goes on whatever the answer is (`NewClient` in pkg/apiclient/apiclient.go).
    pub fn is_cli_probe(&self) -> bool {
        self.uri.path() == unary::VERSION.0 && caller::is_cli(&self.headers)
    }

    /// The error for this call, if it did nothing.
    pub fn undelivered(&self, fault: &Fault) -> Status {
        if self.answer_by().is_some_and(|at| at <= Instant::now()) {
            return Status::of_fault(Code::DeadlineExceeded, fault);
        }
        let is_stopping = *fault == Fault::shutting_down();
        match Status::undelivered(fault) {
            // The CLI would make the call twice more (`newConn` in pkg/apiclient/apiclient.go), after all our own tries.
            status if status.code == Code::Unavailable && caller::is_cli(&self.headers) && !is_stopping => {
                Status { code: Code::FailedPrecondition, ..status }
            }
            status => status,
        }
    }

    /// For logs and errors. It leaves out the names in a REST path, which can be repository URLs with passwords.
    pub fn describe(&self) -> String {
        match self.protocol {
            Protocol::Rest => {
                let segments = self.uri.path().split('/');
                let depth = if matches!(self.rpc, Rpc::Stream(_)) { 5 } else { 4 };
                format!("{} {}", self.method, segments.take(depth).collect::<Vec<_>>().join("/"))
            }
            _ => self.uri.path().rsplit('.').next().unwrap_or_default().to_owned(),
        }
    }

    pub fn framing(&self) -> Framing {
        Framing::of(self.protocol, &self.headers)
    }

    pub fn is_from_browser(&self) -> bool {
        self.protocol == Protocol::Rest && caller::is_browser(&self.headers)
    }

    /// Whether it wants Argo CD's own answer at once, as the UI and our own commands do.
    pub fn is_observer(&self) -> bool {
        self.is_from_browser() || self.headers.contains_key(caller::OBSERVER)
    }

    /// The size of its body, which is what reading its arguments costs.
    pub fn size(&self) -> usize {
        self.upload.bytes().map_or(0, Bytes::len)
    }

    /// The request as one message, wherever REST has put its parts. `None` if we cannot be sure of reading it.
    pub fn argument(&self) -> Option<Doc> {
        let body = self.body()?;
        if self.protocol != Protocol::Rest {
            return Some(body);
        }
        let argument = match self.rpc {
            Rpc::Sync | Rpc::Rollback | Rpc::PatchApplication => body,
            Rpc::Change(Resource::Project, Change::Create | Change::Update) => {
                body.with(OBJECT, &body.get(Key(1, "project"))?)
            }
            Rpc::Change(_, Change::Create | Change::Update) => self.query_doc().with(OBJECT, &body),
            Rpc::Change(_, Change::UpdateSpec) => self.query_doc().with(keys::SPEC, &body),
            _ => self.query_doc(),
        };
        Some(
            self.name_in_path
                .as_ref()
                .map_or_else(|| argument.clone(), |name| argument.with_text(keys::query::NAME, name)),
        )
    }

    /// The one message in the body.
    pub fn body(&self) -> Option<Doc> {
        let bytes = self.upload.bytes()?;
        let doc = match self.protocol {
            Protocol::Rest if bytes.trim_ascii().is_empty() => Doc::empty(Encoding::Json),
            Protocol::Rest => Doc::new(Encoding::Json, bytes.clone()),
            _ => {
                match framing::grpc_pieces(bytes.clone()).next().filter(|piece| piece.raw.len() == bytes.len())?.content
                {
                    Content::Message(message) => message,
                    _ => return None,
                }
            }
        };
        doc.is_well_formed().then_some(doc)
    }

    pub fn set_body(&mut self, message: &Doc) {
        let bytes =
            if self.protocol == Protocol::Rest { message.bytes.clone() } else { framing::grpc_frame(&message.bytes) };
        self.headers.remove(header::CONTENT_LENGTH);
        self.upload = Upload::whole(bytes);
    }

    fn query(&self) -> form_urlencoded::Parse<'_> {
        form_urlencoded::parse(self.uri.query().unwrap_or_default().as_bytes())
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        self.query().find(|(found, _)| found == name).map(|(_, value)| value.into_owned())
    }

    fn query_doc(&self) -> Doc {
        let mut members = serde_json::Map::new();
        for (name, value) in self.query() {
            if let Value::Array(values) = members.entry(name).or_insert(Value::Array(Vec::new())) {
                values.push(value.into());
            }
        }
        Doc::new(Encoding::Json, Value::Object(members).to_string())
    }

    /// Replaces a REST parameter. An empty value removes it.
    pub fn set_parameter(&mut self, name: &str, value: &str) {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.query().filter(|(found, _)| found.split('.').next() != Some(name)));
        if !value.is_empty() {
            query.append_pair(name, value);
        }
        let mut uri = self.uri.clone().into_parts();
        uri.path_and_query = format!("{}?{}", self.uri.path(), query.finish()).parse().ok();
        self.uri = Uri::from_parts(uri).unwrap_or_default();
    }

    /// Sets or clears a number among a stream's arguments.
    pub fn set_argument(&mut self, key: Key, value: Option<u64>) {
        if self.protocol == Protocol::Rest {
            self.set_parameter(key.1, &value.map(|number| number.to_string()).unwrap_or_default());
        } else if let Some(message) = self.body() {
            self.set_body(&value.map_or_else(|| message.without(key), |number| message.with_number(key, number)));
        }
    }

    pub fn set_text_argument(&mut self, key: Key, value: &str) {
        if self.protocol == Protocol::Rest {
            self.set_parameter(key.1, value);
        } else if let Some(message) = self.body() {
            self.set_body(&message.with_text(key, value));
        }
    }

    /// Whether its reply may grow with the number of applications, or with a log or a file.
    pub fn may_be_large(&self) -> bool {
        let lacks = |key| self.argument().is_none_or(|argument| argument.text(key).is_empty());
        match self.rpc {
            Rpc::Read if methods::lists_applications(self.uri.path()) => lacks(keys::query::NAME),
            Rpc::Read => methods::reads_manifests(self.uri.path()),
            Rpc::Stream(Stream::Applications) => lacks(keys::query::NAME) && lacks(keys::query::VERSION),
            Rpc::Stream(Stream::Logs) => true,
            Rpc::OpenRead => self.protocol == Protocol::Rest && !["/healthz", "/terminal"].contains(&self.uri.path()),
            _ => false,
        }
    }

    /// One attempt's request. `None` if the body was too large to keep and has been sent before.
    pub fn request(&self) -> Option<Request<Payload>> {
        let mut request = Request::new(self.upload.replay()?);
        (*request.method_mut(), *request.uri_mut(), *request.headers_mut()) =
            (self.method.clone(), self.uri.clone(), self.headers.clone());
        if self.may_be_large() {
            request.extensions_mut().insert(MayBeLarge);
        }
        if let Some(dispatched) = &self.dispatched {
            request.extensions_mut().insert(dispatched.clone());
        }
        if let Some(deadline) = self.deadline {
            let left = deadline.saturating_duration_since(Instant::now());
            let text = if left.as_secs() < 99_999 {
                format!("{}m", left.as_millis() + 1)
            } else {
                format!("{}S", left.as_secs().min(99_999_999))
            };
            request.headers_mut().extend(
                HeaderValue::try_from(text).map(|value| (header::HeaderName::from_static(GRPC_TIMEOUT), value)),
            );
        }
        Some(request)
    }
}

fn parse_timeout(value: &HeaderValue) -> Option<Duration> {
    let (unit, digits) = value.as_bytes().split_last()?;
    let count: u32 = std::str::from_utf8(digits).ok()?.parse().ok()?;
    let unit = match unit {
        b'H' => Duration::from_secs(3600),
        b'M' => Duration::from_secs(60),
        b'S' => Duration::from_secs(1),
        b'm' => Duration::from_millis(1),
        b'u' => Duration::from_micros(1),
        b'n' => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count)
}
