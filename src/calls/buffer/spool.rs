//! A queue of bytes that overflows from memory into unlinked files.
//!
//! SPDY has no flow control, so a reply has to be taken off the tunnel at once, however slowly its client reads.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
};

use bytes::Bytes;

use super::{Budget, Share};

static MEMORY: Budget = Budget::new(48 << 20);
static DISK: Budget = Budget::new(2 << 30);
const MEMORY_EACH: usize = 24 << 20;
/// Small replies never depend on what the neighbours have left.
const MEMORY_GUARANTEED: usize = 16 << 10;
const DISK_EACH: usize = 512 << 20;
/// A file's space is returned once all of it has been read.
const FILE_SIZE: usize = 64 << 20;
const READ_SIZE: usize = 64 << 10;

enum Segment {
    Memory(Bytes),
    File { file: File, written: usize, read: usize },
}

pub struct Spool {
    segments: VecDeque<Segment>,
    memory: Share,
    disk: Share,
}

impl Default for Spool {
    fn default() -> Self {
        Self { segments: VecDeque::new(), memory: MEMORY.share(), disk: DISK.share() }
    }
}

impl Spool {
    pub fn is_empty(&self) -> bool {
        self.segments.is_empty()
    }

    /// The bytes that it occupies.
    pub fn size(&self) -> usize {
        self.memory.bytes + self.disk.bytes
    }

    /// File operations here block, but only on the page cache.
    pub fn push(&mut self, bytes: Bytes) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        if self.disk.bytes == 0
            && self.memory.bytes + bytes.len() <= MEMORY_EACH
            && self.memory.grow(bytes.len(), MEMORY_GUARANTEED)
        {
            // A small slice would keep the whole buffer that it was read into alive, uncounted.
            let is_small_backlog = bytes.len() < 4096 && !self.is_empty();
            self.segments.push_back(Segment::Memory(if is_small_backlog {
                Bytes::copy_from_slice(&bytes)
            } else {
                bytes
            }));
            return Ok(());
        }
        if self.disk.bytes + bytes.len() > DISK_EACH || !self.disk.grow(bytes.len(), 0) {
            return Err(io::Error::other(
                "too much is waiting to be read (512 MiB for one reply, 2 GiB for all); read faster or ask for less",
            ));
        }
        self.write(&bytes).map_err(|error| {
            let folder = std::env::temp_dir();
            io::Error::other(format!(
                "a large reply cannot be kept in {}: {error}; set TMPDIR to a writable folder",
                folder.display()
            ))
        })
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !matches!(self.segments.back(), Some(Segment::File { written, .. }) if *written < FILE_SIZE) {
            self.segments.push_back(Segment::File { file: tempfile::tempfile()?, written: 0, read: 0 });
        }
        if let Some(Segment::File { file, written, .. }) = self.segments.back_mut() {
            file.seek(SeekFrom::End(0))?;
            file.write_all(bytes)?;
            *written += bytes.len();
        }
        Ok(())
    }

    pub fn pop(&mut self) -> io::Result<Option<Bytes>> {
        match self.segments.pop_front() {
            None => Ok(None),
            Some(Segment::Memory(bytes)) => {
                self.memory.shrink(bytes.len());
                Ok(Some(bytes))
            }
            Some(Segment::File { mut file, written, read }) => {
                let mut chunk = vec![0; (written - read).min(READ_SIZE)];
                file.seek(SeekFrom::Start(read as u64))?;
                file.read_exact(&mut chunk)?;
                if read + chunk.len() < written {
                    self.segments.push_front(Segment::File { file, written, read: read + chunk.len() });
                } else {
                    self.disk.shrink(written);
                }
                Ok(Some(chunk.into()))
            }
        }
    }

    pub fn take_all(&mut self) -> io::Result<Bytes> {
        let mut chunks = std::iter::from_fn(|| self.pop().transpose()).collect::<io::Result<Vec<_>>>()?;
        Ok(if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_keep_their_order_through_memory_and_disk_and_all_space_is_returned() {
        let chunks: Vec<_> = (0..30).map(|fill| Bytes::from(vec![fill; 1 << 20])).collect();
        let mut spool = Spool::default();
        let mut read = Vec::new();
        for (place, chunk) in chunks.iter().enumerate() {
            spool.push(chunk.clone()).unwrap();
            if place % 13 == 12 {
                read.extend(spool.pop().unwrap().unwrap());
            }
        }
        assert!(spool.disk.bytes > 0 && spool.memory.bytes <= MEMORY_EACH);
        read.extend(spool.take_all().unwrap());
        assert!(read == chunks.concat());
        assert_eq!(spool.size(), 0);
    }
}
