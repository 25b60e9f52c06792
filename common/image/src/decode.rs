//! From a file to RGB. The format is told from the file's first bytes, and its size is checked from its header.

use crate::{Error, MAX_FILE_BYTES, MAX_PIXELS, Pixels};
use std::fmt::Display;
use std::io::Cursor;
use strata_plan::{IMAGE_DECODING_BYTES, MAX_IMAGE_SIDE};
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

/// What is left for the decoders' rows, tables and metadata.
const SPARE_BYTES: u64 = 32 << 20;

pub(crate) struct Decoded {
    pub pixels: Pixels,
    /// EXIF's, from 1 to 8.
    pub orientation: u32,
}

struct Codec {
    name: &'static str,
    recognises: fn(&[u8]) -> bool,
    decode: fn(&[u8]) -> Result<Decoded, Failure>,
}

const CODECS: [Codec; 4] = [
    Codec { name: "PNG", recognises: |file| file.starts_with(b"\x89PNG\r\n\x1a\n"), decode: png },
    Codec { name: "JPEG", recognises: |file| file.starts_with(b"\xff\xd8\xff"), decode: jpeg },
    Codec {
        name: "WebP",
        recognises: |file| file.starts_with(b"RIFF") && file.get(8..12) == Some(b"WEBP"),
        decode: webp,
    },
    Codec { name: "GIF", recognises: |file| file.starts_with(b"GIF87a") || file.starts_with(b"GIF89a"), decode: gif },
];

/// Formats that people have and that are not decoded, by bytes at an offset.
const OTHERS: [(usize, &[u8], &str); 8] = [
    (4, b"ftypavif", "an AVIF file"),
    (4, b"ftyphei", "a HEIC file"),
    (4, b"ftypmif1", "a HEIC file"),
    (0, b"II*\0", "a TIFF file"),
    (0, b"MM\0*", "a TIFF file"),
    (0, b"BM", "a BMP file"),
    (0, b"%PDF", "a PDF file"),
    (0, b"<", "text, such as SVG or HTML"),
];

enum Failure {
    Damaged(String),
    TooLarge(String),
}

impl<E: Display> From<E> for Failure {
    fn from(cause: E) -> Self {
        Self::Damaged(cause.to_string().trim().into())
    }
}

pub(crate) fn decode(file: &[u8]) -> Result<Decoded, Error> {
    if file.len() > MAX_FILE_BYTES {
        return Err(Error::TooLarge(format!("its file has more than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    let Some(codec) = CODECS.iter().find(|codec| (codec.recognises)(file)) else {
        let other = OTHERS.iter().find(|(at, magic, _)| file.get(*at..).is_some_and(|rest| rest.starts_with(magic)));
        let unknown = if file.is_empty() { "empty" } else { "in no known format" };
        return Err(Error::Unsupported(other.map_or(unknown, |(.., name)| name)));
    };
    // A decoder's own bug must fail only this image.
    let decoded =
        std::panic::catch_unwind(|| (codec.decode)(file)).unwrap_or_else(|_| Err("its decoder gave up".into()));
    decoded.map_err(|failure| match failure {
        Failure::Damaged(cause) => Error::Damaged { format: codec.name, cause },
        Failure::TooLarge(cause) => Error::TooLarge(cause),
    })
}

/// Decoding takes `bytes_per_pixel` at its peak. Resizing takes at most 7, which the limit on pixels leaves room for.
fn check_size(width: u32, height: u32, bytes_per_pixel: u64) -> Result<(), Failure> {
    let most = MAX_PIXELS.min((IMAGE_DECODING_BYTES - SPARE_BYTES) / bytes_per_pixel);
    if width == 0 || height == 0 {
        return Err("it has no pixels".into());
    }
    if width.max(height) > MAX_IMAGE_SIDE || u64::from(width) * u64::from(height) > most {
        return Err(Failure::TooLarge(format!(
            "it has {width} by {height} pixels, and the most for its kind is {} million, and {MAX_IMAGE_SIDE} a side",
            most / 1_000_000
        )));
    }
    Ok(())
}

/// Metadata that cannot be read is no reason to refuse an image.
fn orientation(exif: Option<&[u8]>) -> u32 {
    let read = |exif: &[u8]| {
        let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif).to_vec();
        let fields = exif::Reader::new().continue_on_error(true).read_raw(tiff);
        let fields = fields.or_else(|error| error.distill_partial_result(drop)).ok()?;
        fields.get_field(exif::Tag::Orientation, exif::In::PRIMARY)?.value.get_uint(0)
    };
    // A JPEG's segment holds no more. Fields may overlap, so a larger block could be made to take far more memory.
    exif.filter(|exif| exif.len() <= 1 << 16).and_then(read).filter(|value| (1..=8).contains(value)).unwrap_or(1)
}

fn png(file: &[u8]) -> Result<Decoded, Failure> {
    let mut decoder = png::Decoder::new_with_limits(Cursor::new(file), png::Limits { bytes: SPARE_BYTES as usize });
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.set_transformations(png::Transformations::normalize_to_color8());
    let (width, height) = decoder.read_header_info()?.size();
    check_size(width, height, 4)?;
    let mut reader = decoder.read_info()?;
    let mut samples = vec![0; reader.output_buffer_size().ok_or("it does not fit in memory")?];
    let frame = reader.next_frame(&mut samples)?;
    samples.truncate(frame.buffer_size());
    let pixels = Pixels::from_samples(frame.width, frame.height, samples);
    Ok(Decoded { pixels, orientation: orientation(reader.info().exif_metadata.as_deref()) })
}

fn jpeg(file: &[u8]) -> Result<Decoded, Failure> {
    let options = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let options = options.jpeg_set_out_colorspace(ColorSpace::RGB);
    // Headers are read leniently, as viewers do. The scans are not, or a file that is cut short would end in grey.
    let mut decoder = zune_jpeg::JpegDecoder::new_with_options(ZCursor::new(file), options.set_strict_mode(false));
    decoder.decode_headers()?;
    let info = decoder.info().ok_or("it has no frame")?;
    let (width, height) = (info.width.into(), info.height.into());
    let coefficients = if decoder.buffers_all_coefficients() == Some(false) { 0 } else { 2 * info.components };
    check_size(width, height, 3 + u64::from(coefficients))?;
    decoder.set_options(options.set_strict_mode(true));
    let pixels = Pixels::from_samples(width, height, decoder.decode()?);
    Ok(Decoded { pixels, orientation: orientation(info.exif_data.as_deref()) })
}

/// Of an animation, the first frame.
fn webp(file: &[u8]) -> Result<Decoded, Failure> {
    let mut decoder = image_webp::WebPDecoder::new(Cursor::new(file))?;
    decoder.set_memory_limit(SPARE_BYTES as usize);
    let (width, height) = decoder.dimensions();
    check_size(width, height, if decoder.is_animated() { 16 } else { 10 })?;
    let mut samples = vec![0; decoder.output_buffer_size().ok_or("it does not fit in memory")?];
    decoder.read_image(&mut samples)?;
    let exif = decoder.exif_metadata().unwrap_or_default();
    Ok(Decoded { pixels: Pixels::from_samples(width, height, samples), orientation: orientation(exif.as_deref()) })
}

/// The first frame, in its place on a white screen.
fn gif(file: &[u8]) -> Result<Decoded, Failure> {
    let mut options = gif::DecodeOptions::new();
    options.set_color_output(gif::ColorOutput::RGBA);
    let mut decoder = options.read_info(file)?;
    let (screen_width, screen_height) = (decoder.width(), decoder.height());
    let frame = decoder.next_frame_info()?.ok_or("it has no frame")?;
    let [left, top, width, height] = [frame.left, frame.top, frame.width, frame.height].map(u32::from);
    let screen = ((left + width).max(screen_width.into()), (top + height).max(screen_height.into()));
    check_size(width, height, 8)?;
    check_size(screen.0, screen.1, 8)?;
    let mut samples = vec![0; decoder.buffer_size()];
    decoder.read_into_buffer(&mut samples)?;
    Ok(Decoded { pixels: Pixels::from_samples(width, height, samples).on_white(screen, left, top), orientation: 1 })
}
