//! One argocd-server process, with the habits of the real one that matter to a proxy.

mod accounts;
mod api;
mod compression;
mod controller;
mod dex;
mod fields;
mod store;
mod wire;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use tokio::{
    io::{AsyncReadExt, DuplexStream},
    sync::watch,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

pub use self::{accounts::Accounts, api::handle, compression::gzip, dex::DexMood, store::Store};
use crate::Io;

/// May do anything, and so may any token that begins like it.
pub const TOKEN: &str = "argocd-token";
/// May only read.
pub const VIEWER_TOKEN: &str = "viewer-token";
const H2_PING_HEADER: [u8; 9] = [0, 0, 8, 6, 0, 0, 0, 0, 0];

pub struct Server {
    store: Arc<Store>,
    tls: Option<TlsAcceptor>,
    root_path: String,
    listener: Mutex<Option<Listener>>,
    /// While set, it reads nothing.
    pub is_hung: watch::Sender<bool>,
    pub connections: AtomicU64,
    pub http2_pings: AtomicU64,
}

#[derive(Clone, Default)]
struct Listener {
    draining: CancellationToken,
    killed: CancellationToken,
    connections: TaskTracker,
}

impl Server {
    pub fn start(store: Arc<Store>, tls: Option<TlsAcceptor>, root_path: &str) -> Arc<Self> {
        Arc::new(Self {
            store,
            tls,
            root_path: root_path.into(),
            listener: Mutex::new(Some(Listener::default())),
            is_hung: watch::Sender::new(false),
            connections: AtomicU64::new(0),
            http2_pings: AtomicU64::new(0),
        })
    }

    /// `None` while the port refuses.
    pub fn connect(self: &Arc<Self>) -> Option<DuplexStream> {
        let listener = self.listener.lock().unwrap().clone()?;
        self.connections.fetch_add(1, Relaxed);
        let ((ours, theirs), server) = (tokio::io::duplex(256 << 10), self.clone());
        listener.connections.spawn(listener.killed.run_until_cancelled_owned(server.serve(ours, listener.draining)));
        Some(theirs)
    }

    async fn serve(self: Arc<Self>, mut raw: DuplexStream, draining: CancellationToken) -> Option<()> {
        let first = draining.run_until_cancelled(raw.read_u8()).await?.ok()?;
        let (reader, writer) = tokio::io::split(raw);
        let mut io: Box<dyn Io> = Box::new(tokio::io::join(std::io::Cursor::new([first]).chain(reader), writer));
        // Whatever does not begin as it expects is closed without a word.
        match &self.tls {
            Some(tls) if first == 0x16 => io = Box::new(tls.accept(io).await.ok()?),
            None if first != 0x16 => {}
            _ => return None,
        }
        let ((reader, writer), counter) = (tokio::io::split(io), self.clone());
        let reader = tokio_util::io::InspectReader::new(reader, move |bytes: &[u8]| {
            if bytes.len() < 1024 && bytes.windows(9).any(|window| window == H2_PING_HEADER) {
                counter.http2_pings.fetch_add(1, Relaxed);
            }
        });
        let mut hangs = self.is_hung.subscribe();
        let mut connection = crate::serve_http(Box::new(tokio::io::join(reader, writer)), draining, move |request| {
            Box::pin(handle(self.store.clone(), self.root_path.clone(), request.map(crate::boxed)))
        });
        loop {
            hangs.wait_for(|is_hung| !is_hung).await.ok()?;
            tokio::select! {
                () = &mut connection => return None,
                _ = hangs.changed() => {}
            }
        }
    }

    /// Closes the port and sends GOAWAY. As with the real one, any open stream makes it wait, here for ever.
    pub async fn drain(&self) {
        let Some(listener) = self.listener.lock().unwrap().take() else { return };
        listener.draining.cancel();
        listener.connections.close();
        listener.connections.wait().await;
    }

    pub fn kill(&self) {
        if let Some(listener) = self.listener.lock().unwrap().take() {
            listener.killed.cancel();
        }
    }

    pub fn listen(&self) {
        *self.listener.lock().unwrap() = Some(Listener::default());
    }
}
