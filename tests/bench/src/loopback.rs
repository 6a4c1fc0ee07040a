//! A server that has its one reply ready in memory. It shows the least time that handing a reply on can take.

use argotether_sim::{pki::Authority, serve_http, streamed};
use futures_util::stream;
use http::{HeaderMap, Response};
use hyper::body::{Bytes, Frame};
use tokio_util::sync::CancellationToken;

/// Returns its address. It runs on a thread of its own until the benchmark ends.
pub fn serve(size: usize) -> String {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let accept_all = async move {
        let (listener, tls) = (tokio::net::TcpListener::from_std(listener).unwrap(), Authority::default().acceptor());
        let reply = Bytes::from(vec![b'x'; size]);
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let (io, reply) = (Box::new(tls.accept(stream).await.unwrap()), reply.clone());
            tokio::spawn(serve_http(io, CancellationToken::new(), move |_| {
                let success = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let frames = [Frame::data(reply.clone()), Frame::trailers(success)];
                Box::pin(std::future::ready(Response::new(streamed(stream::iter(frames)))))
            }));
        }
    };
    std::thread::spawn(|| {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(accept_all)
    });
    address
}
