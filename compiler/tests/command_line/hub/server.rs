//! A stand-in for the Hugging Face Hub and its file servers, on two ports of loopback.

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

const PAGE: usize = 2;

#[derive(Default)]
pub struct State {
    /// By repository, then by path.
    pub files: BTreeMap<String, BTreeMap<String, Vec<u8>>>,
    /// The only token that may read files, if the repository is gated.
    pub gate: Option<String>,
    /// Every so many requests get a 429, every so many ranges are cut half-way, and every so many end all addresses.
    pub limit_every: Option<usize>,
    pub cut_every: Option<usize>,
    pub expire_every: Option<usize>,
    /// Ranges that start past this are refused.
    pub refuse_past: Option<usize>,
    /// The last byte of each file is served wrong.
    pub corrupt: bool,
    /// In a listing, files with this in their path have this many bytes more.
    pub claimed_extra: Option<(&'static str, u64)>,
    pub requests: usize,
    pub ranges: usize,
    pub bytes_served: usize,
    pub tokens_seen_by_file_server: usize,
    signature: usize,
}

pub struct Hub {
    pub address: String,
    state: Arc<Mutex<State>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Hub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let addresses = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let hub = Self { address: addresses[0].clone(), state: Arc::default() };
        for listener in listeners {
            let (state, addresses) = (hub.state.clone(), addresses.clone());
            std::thread::spawn(move || {
                listener.incoming().for_each(|stream| serve(&stream.unwrap(), &state, &addresses))
            });
        }
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn put(&self, repository: &str, path: &str, bytes: Vec<u8>) {
        self.state().files.entry(repository.into()).or_default().insert(path.into(), bytes);
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>, addresses: &[String; 2]) {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(target) = lines.first().and_then(|line| line.split(' ').nth(1)) else { return };
    let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    let answer = state.lock().unwrap().answer(target, header("authorization"), header("range"), addresses);
    let Answer { status, header, body, length } = answer;
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{header}\r\n\r\n");
    let _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

struct Answer {
    status: u16,
    header: String,
    body: Vec<u8>,
    length: usize,
}

fn answer(status: u16, header: &str, body: impl Into<Vec<u8>>) -> Answer {
    let body = body.into();
    Answer { status, header: header.into(), length: body.len(), body }
}

fn is_due(every: Option<usize>, count: usize) -> bool {
    every.is_some_and(|every| count.is_multiple_of(every))
}

impl State {
    fn answer(&mut self, target: &str, token: Option<&str>, range: Option<&str>, [hub, cdn]: &[String; 2]) -> Answer {
        self.requests += 1;
        if is_due(self.limit_every, self.requests) {
            return answer(429, "ratelimit: \"resolvers\";r=0;t=0", "");
        }
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = path.replace("%20", " ");
        let parts: Vec<_> = path.trim_start_matches("/api/models").split('/').skip(1).collect();
        let [owner, model, kind, revision, rest @ ..] = &parts[..] else { return answer(400, "server: hub", "") };
        let repository = format!("{owner}/{model}");
        let Some(files) = self.files.get(&repository) else { return answer(401, "x-error-code: RepoNotFound", "") };
        let commit = &sha256(files.values().map(|file| sha256(file)).collect::<String>().as_bytes())[..40];
        let may_read = self.gate.as_ref().is_none_or(|gate| token == Some(&format!("Bearer {gate}")));
        match *kind {
            "revision" => answer(200, "server: hub", json!({ "sha": commit }).to_string()),
            _ if *kind != "signed" && revision != &commit => answer(404, "x-error-code: RevisionNotFound", ""),
            "tree" => {
                let entry = |(path, bytes): (&String, &Vec<u8>)| {
                    let oid = if may_read { sha256(bytes) } else { "*".repeat(64) };
                    let extra = self.claimed_extra.filter(|(part, _)| path.contains(part));
                    let size = bytes.len() as u64 + extra.map_or(0, |(_, bytes)| bytes);
                    json!({ "type": "file", "path": path, "size": size, "lfs": { "oid": oid } })
                };
                let from = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
                let page = files.iter().skip(from).take(PAGE).map(entry);
                let page: Value = page.chain([json!({ "type": "directory", "path": "d", "size": 0 })]).collect();
                let next = format!("link: <{hub}{path}?recursive=true&cursor={}>; rel=\"next\"", from + PAGE);
                answer(200, if from + PAGE < files.len() { &next } else { "server: hub" }, page.to_string())
            }
            "resolve" if !may_read => answer(403, "x-error-code: GatedRepo", ""),
            "resolve" => {
                let path = rest.join("/").replace(' ', "%20");
                answer(302, &format!("location: {cdn}/{repository}/signed/{}/{path}", self.signature), "")
            }
            _ => {
                self.tokens_seen_by_file_server += usize::from(token.is_some());
                let file = &files[&rest.join("/")];
                let (first, last) = range.unwrap().strip_prefix("bytes=").unwrap().split_once('-').unwrap();
                let (first, last): (usize, usize) = (first.parse().unwrap(), last.parse().unwrap());
                if *revision != self.signature.to_string() || self.refuse_past.is_some_and(|past| first > past) {
                    return answer(403, "server: cdn", "");
                }
                let mut part =
                    answer(206, &format!("content-range: bytes {first}-{last}/{}", file.len()), &file[first..=last]);
                if self.corrupt && last + 1 == file.len() {
                    part.body[last - first] ^= 1;
                }
                self.ranges += 1;
                if is_due(self.cut_every, self.ranges) {
                    part.body.truncate(part.length / 2);
                }
                self.signature += usize::from(is_due(self.expire_every, self.ranges));
                self.bytes_served += part.body.len();
                part
            }
        }
    }
}
