#[path = "../../src/base"]
pub mod base {
    pub mod fault;
    pub mod files;
    pub mod platform;
    pub mod text;

    pub use fault::Fault;

    pub trait Io: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}
    impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Io for T {}
    pub type BoxIo = Box<dyn Io>;
}
