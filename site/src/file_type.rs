//! The types of file that a feed of files, or a destination, can allow.

use icelock_base::word_enum;

word_enum! {
    /// What a file is, going by its content. A compressed file has the type of what it holds.
    FileType {
        Safetensors = "safetensors",
        Gguf = "gguf",
        Onnx = "onnx",
        Numpy = "numpy",
        Hdf5 = "hdf5",
        Pickle = "pickle",
        Oci = "oci",
        Deb = "deb",
        Rpm = "rpm",
        Executable = "executable",
        Sbom = "sbom",
        Osv = "osv",
        Yara = "yara",
        Signature = "signature",
        Zip = "zip",
        Tar = "tar",
        Text = "text",
        Json = "json",
        Csv = "csv",
        Parquet = "parquet",
        Xlsx = "xlsx",
        Pdf = "pdf",
        Png = "png",
        Jpeg = "jpeg",
        Svg = "svg",
        /// None of the others.
        Binary = "binary",
    }
}

impl FileType {
    /// Returns whether a list of types has this one, or one that includes it.
    pub fn is_among(self, types: &[Self]) -> bool {
        let is_included = match self {
            Self::Json | Self::Csv | Self::Svg | Self::Sbom => types.contains(&Self::Text),
            Self::Oci => types.contains(&Self::Tar),
            _ => false,
        };
        is_included || types.contains(&self)
    }

    /// Returns whether a file of this type only accompanies others, and so needs no signature of
    /// its maker.
    pub fn is_companion(self) -> bool {
        matches!(self, Self::Sbom | Self::Signature)
    }
}
