//! Says why the connection or an application is broken. It is a client of the daemon, and changes nothing.

pub mod app;
pub mod path;
