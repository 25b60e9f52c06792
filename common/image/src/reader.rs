//! Makes files into tiles for one plan's encoder, and remembers what it has seen.

use crate::decode::{Decoded, decode};
use crate::{Error, Pixels, sizes, tokens};
use fast_image_resize::FilterType;
use std::collections::{HashMap, VecDeque};
use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use strata_plan::{IMAGE_CACHE_BYTES, Resizing, Vision};

/// The serial numbers of at least this many recent tiles are remembered. An older one gets a new number, and is read again.
const GENERATION: usize = 1 << 14;

/// What the encoder takes in one run.
#[derive(Debug, PartialEq)]
pub struct Tile {
    /// Tiles that share one have the same pixels.
    pub serial: u32,
    /// In tokens.
    pub columns: u32,
    pub lines: u32,
    pub pixels: Pixels,
}

impl Tile {
    pub fn token_count(&self) -> u32 {
        self.columns * self.lines
    }

    pub fn tokens(&self) -> impl Iterator<Item = u32> + use<> {
        tokens::ids(self.serial, self.columns, self.token_count())
    }

    /// The bits of what [`strata_plan::VisionPorts::pixels`] takes.
    pub fn patches(&self, vision: &Vision) -> Vec<u16> {
        let normalised: [[u16; 256]; 3] = std::array::from_fn(|channel| {
            let (mean, deviation) = (vision.mean[channel], vision.deviation[channel]);
            std::array::from_fn(|value| half::f16::from_f32((value as f32 / 255.0 - mean) / deviation).to_bits())
        });
        let (&Vision { patch: side, merge, .. }, length) = (vision, vision.patch_values() as usize);
        let mut values = vec![0; (self.token_count() * merge * merge) as usize * length];
        for (index, patch) in (0..).zip(values.chunks_mut(length)) {
            let (token, within) = (index / (merge * merge), index % (merge * merge));
            let (top, left) =
                (token / self.columns * merge + within / merge, token % self.columns * merge + within % merge);
            for (line, out) in (0..3 * side).zip(patch.chunks_mut(side as usize)) {
                let (channel, pixels) =
                    ((line / side) as usize, self.pixels.row(top * side + line % side, left * side, side));
                for (out, pixel) in out.iter_mut().zip(pixels.as_chunks::<3>().0) {
                    *out = normalised[channel][usize::from(pixel[channel])];
                }
            }
        }
        values
    }
}

#[derive(Debug, PartialEq)]
pub struct Image {
    pub tiles: Vec<Tile>,
    /// How many tiles lie side by side, if it was cut up. The last tile then shows it all.
    across: Option<usize>,
}

impl Image {
    pub fn bytes(&self) -> usize {
        self.tiles.iter().map(|tile| tile.pixels.rgb.len()).sum()
    }

    /// What takes the place of a chat template's image `token`: that token for each tile, among Idefics3's markers.
    pub fn markup(&self, token: &str) -> String {
        const AROUND: &str = "<fake_token_around_image>";
        let Some(across) = self.across else { return token.into() };
        let mut markup = String::new();
        for index in 0..self.tiles.len() - 1 {
            let (line, column) = (1 + index / across, 1 + index % across);
            let _ =
                write!(markup, "{AROUND}<row_{line}_col_{column}>{token}{}", if column == across { "\n" } else { "" });
        }
        let gap = if markup.is_empty() { "" } else { "\n" };
        format!("{markup}{gap}{AROUND}<global-img>{token}{AROUND}")
    }
}

pub struct ImageReader {
    vision: Vision,
    /// The plan has memory for decoding one image at a time.
    serials: Mutex<Serials>,
    /// By their files' hashes, the last used at the back.
    recent: Mutex<VecDeque<(blake3::Hash, Arc<Image>)>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl ImageReader {
    pub fn new(vision: &Vision) -> Self {
        Self { vision: vision.clone(), serials: Mutex::default(), recent: Mutex::default() }
    }

    pub fn vision(&self) -> &Vision {
        &self.vision
    }

    pub fn read(&self, file: &[u8]) -> Result<Arc<Image>, Error> {
        let hash = blake3::hash(file);
        let mut recent = lock(&self.recent);
        if let Some(entry) = recent.iter().position(|entry| entry.0 == hash).and_then(|at| recent.remove(at)) {
            recent.push_back(entry.clone());
            return Ok(entry.1);
        }
        drop(recent);

        let mut serials = lock(&self.serials);
        let (parts, across) = self.cut(decode(file)?);
        let side = self.vision.token_side();
        let tile = |pixels: Pixels| {
            Ok(Tile { serial: serials.of(&pixels)?, columns: pixels.width / side, lines: pixels.height / side, pixels })
        };
        let image = Arc::new(Image { tiles: parts.into_iter().map(tile).collect::<Result<_, _>>()?, across });
        let mut recent = lock(&self.recent);
        recent.push_back((hash, image.clone()));
        let mut bytes: usize = recent.iter().map(|(_, image)| image.bytes()).sum();
        while bytes as u64 > IMAGE_CACHE_BYTES
            && let Some((_, oldest)) = recent.pop_front()
        {
            bytes -= oldest.bytes();
        }
        Ok(image)
    }

    fn cut(&self, Decoded { pixels, orientation }: Decoded) -> (Vec<Pixels>, Option<usize>) {
        let size = if orientation > 4 { (pixels.height, pixels.width) } else { (pixels.width, pixels.height) };
        match self.vision.resizing {
            Resizing::Area { least, most } => {
                let side = self.vision.token_side();
                let (columns, lines) = sizes::by_area(size, side, least, most);
                (vec![pixels.resized(orientation, (columns * side, lines * side), FilterType::CatmullRom)], None)
            }
            Resizing::Tiles { side, longest } => {
                let size = sizes::by_longest(size, longest);
                let (across, down) = (size.0.div_ceil(side), size.1.div_ceil(side));
                let scaled = pixels.resized(orientation, size, FilterType::Lanczos3);
                drop(pixels);
                let whole = scaled.resized(1, (across * side, down * side), FilterType::Lanczos3);
                let count = if across * down > 1 { across * down } else { 0 };
                let tiles = (0..count).map(|index| whole.square(index % across * side, index / across * side, side));
                (tiles.chain([whole.resized(1, (side, side), FilterType::Lanczos3)]).collect(), Some(across as usize))
            }
        }
    }
}

/// By the hash of a tile's pixels. No number is given twice.
#[derive(Default)]
struct Serials {
    young: HashMap<blake3::Hash, u32>,
    old: HashMap<blake3::Hash, u32>,
    given: u32,
}

impl Serials {
    fn of(&mut self, pixels: &Pixels) -> Result<u32, Error> {
        let hash = blake3::Hasher::new().update(&pixels.width.to_le_bytes()).update(&pixels.rgb).finalize();
        let serial = match self.young.get(&hash).or(self.old.get(&hash)) {
            Some(&known) => known,
            None if self.given == tokens::SERIALS => return Err(Error::OutOfIds),
            None => {
                self.given += 1;
                self.given - 1
            }
        };
        if self.young.len() == GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.insert(hash, serial);
        Ok(serial)
    }
}
