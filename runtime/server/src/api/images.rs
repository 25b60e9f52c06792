//! An image part of a message. Only data inside the request is read: no address is ever opened.

use crate::error::Result;
use crate::fields::Field;
use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use std::sync::Arc;
use strata_image::{Image, ImageReader, MAX_FILE_BYTES, MAX_IMAGES};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);
const INLINE_ONLY: &str = "this server takes only inline images, and opens no address or stored file; \
                           send the image as base64, or as a data: URL";

pub(super) fn is_image(part: &Field) -> bool {
    matches!(part.value["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

/// The stated media type is ignored, since clients often get it wrong.
pub(super) fn read(part: &Field, reader: &ImageReader) -> Result<Arc<Image>> {
    if part.work.count_image() > MAX_IMAGES {
        return Err(part.invalid(format!("a request may have {MAX_IMAGES} images at most")));
    }
    let (field, text) = base64_of(part)?;
    // Room for the line breaks of MIME.
    if text.len() > MAX_FILE_BYTES / 2 * 3 {
        return Err(
            field.invalid(format!("the image is too large: its file has more than {} MiB", MAX_FILE_BYTES >> 20))
        );
    }
    let is_wrapped = memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some();
    let passing = text.len() / 4 * 3 + if is_wrapped { text.len() } else { 0 };
    part.work.charge(passing)?;
    let file = if is_wrapped { BASE64.decode(text.replace(['\n', '\r'], "")) } else { BASE64.decode(text) };
    let file = file.map_err(|error| field.invalid(format!("this is not base64: {error}")))?;
    let image = reader.read(&file).map_err(|cause| field.invalid(cause))?;
    drop(file);
    part.work.refund(passing);
    part.work.charge(image.bytes()).map(|()| image)
}

/// From OpenAI's `image_url`, which is a URL or an object with one, or from Anthropic's `source`.
fn base64_of<'a>(part: &Field<'a>) -> Result<(Field<'a>, &'a str)> {
    let (source, url) = (part.at("source"), part.at("image_url"));
    let field = match source.value["type"].as_str() {
        Some("base64") => source.at("data"),
        Some("url") => source.at("url"),
        Some(_) => return Err(source.invalid(INLINE_ONLY)),
        None if part.at("file_id").is_present() => return Err(part.at("file_id").invalid(INLINE_ONLY)),
        None if part.value["type"] == "image" && !url.is_present() => {
            return Err(source.invalid("this must be an object of the type base64"));
        }
        None if url.value.is_object() => url.at("url"),
        None => url,
    };
    let text = field.value.as_str().ok_or_else(|| field.invalid("this must be a string"))?;
    let is_data_url = text.get(..5).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"));
    match text.split_once(',').filter(|_| is_data_url) {
        Some((header, data)) if header.rsplit(';').next().is_some_and(|last| last.eq_ignore_ascii_case("base64")) => {
            Ok((field, data))
        }
        _ if is_data_url => Err(field.invalid("a data: URL must hold base64, as in data:image/png;base64,...")),
        _ if source.value["type"] == "base64" => Ok((field, text)),
        _ => Err(field.invalid(INLINE_ONLY)),
    }
}
