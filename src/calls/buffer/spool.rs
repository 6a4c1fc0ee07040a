//! A queue of bytes that overflows from memory into unlinked files.
//!
//! SPDY has no flow control, so a reply has to be taken off the tunnel at once, however slowly its client reads. The
//! files are written and read on another thread, since a slow disk would otherwise stop every client.

use std::{
    collections::VecDeque,
    fs::File,
    future::poll_fn,
    io::{self, Read, Seek, SeekFrom, Write},
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::task::{JoinHandle, spawn_blocking};

use super::{Budget, Share};
use crate::base::{self, lock};

static MEMORY: Budget = Budget::new(48 << 20);
static DISK: Budget = Budget::new(2 << 30);
const MEMORY_EACH: usize = 24 << 20;
/// Small replies never depend on what the neighbours have left.
const MEMORY_GUARANTEED: usize = 16 << 10;
const DISK_EACH: usize = 512 << 20;
/// A file's space is returned once all of it has been read.
const FILE_SIZE: usize = 64 << 20;
/// How much is gathered for one write, and fetched by one read.
const BLOCK: usize = 64 << 10;

type SharedFile = Arc<Mutex<File>>;

struct SpoolFile {
    file: SharedFile,
    written: usize,
    read: usize,
}

/// Its bytes are, in order: `in_memory`, the block being read, `files`, and `unwritten`.
pub struct Spool {
    in_memory: VecDeque<Bytes>,
    reading: Option<JoinHandle<io::Result<Bytes>>>,
    files: VecDeque<SpoolFile>,
    /// The write of this many of the first chunks in `unwritten`. If it fails, they can still be read from there.
    writing: Option<(JoinHandle<io::Result<SharedFile>>, usize)>,
    unwritten: VecDeque<Bytes>,
    unwritten_size: usize,
    memory: Share,
    disk: Share,
}

impl Default for Spool {
    fn default() -> Self {
        Self {
            in_memory: VecDeque::new(),
            reading: None,
            files: VecDeque::new(),
            writing: None,
            unwritten: VecDeque::new(),
            unwritten_size: 0,
            memory: MEMORY.share(),
            disk: DISK.share(),
        }
    }
}

impl Spool {
    pub fn is_empty(&self) -> bool {
        self.size() == 0
    }

    /// The bytes that it occupies.
    pub fn size(&self) -> usize {
        self.memory.bytes + self.disk.bytes
    }

    /// Each push has to be followed by [`Self::poll_flush`], which is what keeps memory within its limit.
    pub fn push(&mut self, bytes: Bytes) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        // A small slice would keep the whole buffer that it was read into alive, uncounted.
        let bytes = if bytes.len() < 4096 && !self.is_empty() { Bytes::copy_from_slice(&bytes) } else { bytes };
        if self.disk.bytes == 0
            && self.memory.bytes + bytes.len() <= MEMORY_EACH
            && self.memory.grow(bytes.len(), MEMORY_GUARANTEED)
        {
            self.in_memory.push_back(bytes);
            return Ok(());
        }
        if self.disk.bytes + bytes.len() > DISK_EACH || !self.disk.grow(bytes.len(), 0) {
            return Err(io::Error::other(
                "too much is waiting to be read (512 MiB for one reply, 2 GiB for all); read faster or ask for less",
            ));
        }
        self.unwritten_size += bytes.len();
        self.unwritten.push_back(bytes);
        Ok(())
    }

    /// Ready once less than a block is waiting to be written.
    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        loop {
            if let Some((write, count)) = &mut self.writing {
                let count = *count;
                let outcome = ready!(Pin::new(write).poll(cx));
                self.writing = None;
                let file = outcome?.map_err(|error| unwritable(&error))?;
                let written = self.unwritten.drain(..count).map(|chunk| chunk.len()).sum();
                self.unwritten_size -= written;
                match self.files.back_mut().filter(|last| Arc::ptr_eq(&last.file, &file)) {
                    Some(last) => last.written += written,
                    None => self.files.push_back(SpoolFile { file, written, read: 0 }),
                }
            }
            if self.unwritten_size < BLOCK {
                return Poll::Ready(Ok(()));
            }
            let last = self.files.back().filter(|last| last.written < FILE_SIZE);
            let end = last.map(|last| (last.file.clone(), last.written));
            let chunks = self.unwritten.clone();
            self.writing = Some((spawn_blocking(move || append(end, chunks)), self.unwritten.len()));
        }
    }

    /// While a write is under way this can be pending with no waker set: whoever polls the flush wakes the reader.
    pub fn poll_pop(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Bytes>>> {
        if let Some(bytes) = self.in_memory.pop_front() {
            self.memory.shrink(bytes.len());
            return Poll::Ready(Ok(Some(bytes)));
        }
        loop {
            if let Some(read) = &mut self.reading {
                let outcome = ready!(Pin::new(read).poll(cx));
                self.reading = None;
                self.release_read_file();
                return Poll::Ready(outcome?.map(Some));
            }
            self.release_read_file();
            match self.files.front_mut().filter(|first| first.read < first.written) {
                Some(first) => {
                    let file = first.file.clone();
                    let from = first.read;
                    let length = (first.written - from).min(BLOCK);
                    first.read += length;
                    self.reading = Some(spawn_blocking(move || read_at(&file, from, length)));
                }
                None if self.writing.is_some() => return Poll::Pending,
                None => break,
            }
        }
        let Some(bytes) = self.unwritten.pop_front() else { return Poll::Ready(Ok(None)) };
        self.unwritten_size -= bytes.len();
        self.disk.shrink(bytes.len());
        Poll::Ready(Ok(Some(bytes)))
    }

    /// The last file stays while a write may be adding to it.
    fn release_read_file(&mut self) {
        let may_go = self.files.len() > 1 || self.writing.is_none();
        if let Some(file) = self.files.pop_front_if(|first| may_go && first.read == first.written) {
            self.disk.shrink(file.written);
        }
    }

    /// Everything, if it is all in memory and no more than `limit`.
    pub fn take_small(&mut self, limit: usize) -> Option<Bytes> {
        if self.disk.bytes > 0 || self.memory.bytes > limit {
            return None;
        }
        self.memory.shrink(self.memory.bytes);
        Some(joined(std::mem::take(&mut self.in_memory).into()))
    }

    pub async fn take_all(&mut self) -> io::Result<Bytes> {
        poll_fn(|cx| self.poll_flush(cx)).await?;
        let size = self.size();
        let mut chunks = Vec::new();
        while let Some(chunk) = poll_fn(|cx| self.poll_pop(cx)).await? {
            chunks.push(chunk);
        }
        Ok(base::offload(size, move || joined(chunks)).await)
    }
}

fn joined(mut chunks: Vec<Bytes>) -> Bytes {
    if chunks.len() == 1 { chunks.remove(0) } else { chunks.concat().into() }
}

/// Writes at the end of the given file, or into a new one.
fn append(end: Option<(SharedFile, usize)>, chunks: VecDeque<Bytes>) -> io::Result<SharedFile> {
    let (shared, offset) = match end {
        Some(end) => end,
        None => (Arc::new(Mutex::new(tempfile::tempfile()?)), 0),
    };
    let mut file = lock(&shared);
    file.seek(SeekFrom::Start(offset as u64))?;
    chunks.into_iter().try_for_each(|chunk| file.write_all(&chunk))?;
    Ok(shared.clone())
}

fn read_at(file: &Mutex<File>, offset: usize, length: usize) -> io::Result<Bytes> {
    let mut file = lock(file);
    let mut block = vec![0; length];
    file.seek(SeekFrom::Start(offset as u64))?;
    file.read_exact(&mut block)?;
    Ok(block.into())
}

fn unwritable(error: &io::Error) -> io::Error {
    let folder = std::env::temp_dir().display().to_string();
    io::Error::other(format!("a large reply cannot be kept in {folder}: {error}; set TMPDIR to a writable folder"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn bytes_keep_their_order_through_memory_and_disk_and_all_space_is_returned() {
        let sizes = [1 << 20, 100, 20 << 10].into_iter().cycle();
        let chunks: Vec<_> = (0..90).zip(sizes).map(|(fill, size)| Bytes::from(vec![fill; size])).collect();
        let mut spool = Spool::default();
        let mut read = Vec::new();
        for (place, chunk) in chunks.iter().enumerate() {
            spool.push(chunk.clone()).unwrap();
            poll_fn(|cx| spool.poll_flush(cx)).await.unwrap();
            if place % 13 == 12 {
                read.extend(poll_fn(|cx| spool.poll_pop(cx)).await.unwrap().unwrap());
            }
        }
        assert!(!spool.files.is_empty() && spool.memory.bytes <= MEMORY_EACH && spool.unwritten_size < BLOCK);
        read.extend(spool.take_all().await.unwrap());
        assert!(read == chunks.concat());
        assert_eq!(spool.size(), 0);
    }

    #[tokio::test]
    async fn a_disk_that_hangs_holds_up_only_its_own_spool() {
        let mut spool = Spool::default();
        spool.push(vec![1; MEMORY_EACH + 1].into()).unwrap();
        poll_fn(|cx| spool.poll_flush(cx)).await.unwrap();
        let file = spool.files[0].file.clone();
        let mut cx = Context::from_waker(std::task::Waker::noop());
        {
            let _hung = lock(&file);
            spool.push(vec![2; BLOCK].into()).unwrap();
            assert!(spool.poll_flush(&mut cx).is_pending() && spool.poll_pop(&mut cx).is_pending());
        }
        assert!(spool.take_all().await.unwrap() == [vec![1; MEMORY_EACH + 1], vec![2; BLOCK]].concat());
    }
}
