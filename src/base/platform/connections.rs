//! Whose a local TCP connection is, where `/proc` tells.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::Path,
};

/// Whether [`is_descendants_connection`] can ever say yes.
pub fn can_trace_connections() -> bool {
    Path::new("/proc/net/tcp").exists()
}

/// Whether a process below this one has the client's end open.
pub fn is_descendants_connection(client: SocketAddr, server: SocketAddr) -> bool {
    let Some((_, inode)) = client_socket(client, server) else { return false };
    let socket = format!("socket:[{inode}]");
    super::descendants(std::process::id()).into_iter().any(|process| {
        let descriptors = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
        descriptors.filter_map(|entry| fs::read_link(entry.path()).ok()).any(|target| target.as_os_str() == &*socket)
    })
}

/// The user who has the client's end open.
pub fn connections_user(client: SocketAddr, server: SocketAddr) -> Option<u32> {
    // The kernel gives its table in pieces, so a reading can miss a row while other sockets come and go.
    (0..3).find_map(|_| client_socket(client, server)).map(|(user, _)| user)
}

/// The socket's user and inode. One that no process has open any more has the inode 0.
fn client_socket(client: SocketAddr, server: SocketAddr) -> Option<(u32, String)> {
    let ends = [client, server].map(|end| Some(SocketAddr::new(end.ip().to_canonical(), end.port())));
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string).find_map(|table| {
        let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find_map(|row| match row[..] {
            [_, own, other, _, _, _, _, user, _, inode, ..] if inode != "0" && [own, other].map(address) == ends => {
                Some((user.parse().ok()?, inode.into()))
            }
            _ => None,
        })
    })
}

/// The kernel prints each four bytes of an address as one number, in the machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (host, port) = text.split_once(':')?;
    let word = |digits| Some(u32::from_str_radix(std::str::from_utf8(digits).ok()?, 16).ok()?.to_ne_bytes());
    let bytes = host.as_bytes().chunks(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let host =
        <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(host.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}
