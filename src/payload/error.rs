//! The reasons why a body cannot be read.

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the body has the charset \"{0}\", which cannot be read: have the sender use UTF-8")]
    UnknownCharset(String),
    #[error(
        "the body has the content-encoding \"{0}\", which cannot be read: have the sender use gzip, deflate or none"
    )]
    UnknownEncoding(String),
    #[error("the body's content-encoding has more than {0} layers")]
    TooManyLayers(usize),
    #[error("the {encoding} body is over {mib} MiB when decompressed, which is too large to read")]
    TooLarge { encoding: String, mib: u64 },
    #[error("the body has the content-encoding {encoding}, but is not valid {encoding}: {cause}")]
    Corrupt { encoding: String, cause: String },
    #[error("the body is not valid multipart/form-data")]
    InvalidMultipart,
    #[error("the form has over {0} fields, which is too many to read")]
    TooManyFields(usize),
    #[error("the body is a form whose `payload` field is not valid JSON: {0}")]
    InvalidPayloadField(String),
}
