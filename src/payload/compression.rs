//! Undoes a body's `Content-Encoding`, with a limit on the size of the result.

use std::borrow::Cow;
use std::io::Read;

use flate2::bufread::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};

use super::error::Error;
use crate::text;

const MAX_DECOMPRESSED_MIB: u64 = 32;
const MAX_LAYERS: usize = 2;

fn layers(content_encoding: Option<&str>) -> impl Iterator<Item = &str> {
    let outermost_first = content_encoding
        .into_iter()
        .flat_map(|list| list.rsplit(','))
        .map(str::trim);
    // Some senders put their character set in this header by mistake.
    outermost_first.filter(|name| {
        !["", "identity", "utf-8", "utf8"]
            .iter()
            .any(|plain| name.eq_ignore_ascii_case(plain))
    })
}

pub fn is_compressed(content_encoding: Option<&str>) -> bool {
    layers(content_encoding).next().is_some()
}

pub fn decompress<'a>(
    body: &'a [u8],
    content_encoding: Option<&str>,
) -> Result<Cow<'a, [u8]>, Error> {
    let mut body = Cow::Borrowed(body);
    for (depth, name) in layers(content_encoding).enumerate() {
        if depth == MAX_LAYERS {
            return Err(Error::TooManyLayers(MAX_LAYERS));
        }
        body = Cow::Owned(decompress_layer(
            &body,
            &text::line(name, 30).to_ascii_lowercase(),
        )?);
    }
    Ok(body)
}

fn decompress_layer(body: &[u8], name: &str) -> Result<Vec<u8>, Error> {
    let decoder: Box<dyn Read> = match name {
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(body)),
        "deflate" if has_zlib_header(body) => Box::new(ZlibDecoder::new(body)),
        "deflate" => Box::new(DeflateDecoder::new(body)),
        _ => return Err(Error::UnknownEncoding(name.into())),
    };
    let limit = MAX_DECOMPRESSED_MIB << 20;
    let mut plain = Vec::new();
    match decoder.take(limit + 1).read_to_end(&mut plain) {
        Ok(length) if length as u64 > limit => Err(Error::TooLarge {
            encoding: name.into(),
            mib: MAX_DECOMPRESSED_MIB,
        }),
        Ok(_) => Ok(plain),
        Err(error) => Err(Error::Corrupt {
            encoding: name.into(),
            cause: error.to_string(),
        }),
    }
}

/// HTTP's `deflate` is zlib, but some senders omit zlib's header.
fn has_zlib_header(body: &[u8]) -> bool {
    matches!(body, [method, flags, ..] if method & 0x0f == 8 && u16::from_be_bytes([*method, *flags]).is_multiple_of(31))
}
