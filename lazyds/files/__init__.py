"""Where bytes come from and go to: locations, checksums, downloads, unpacking and stores."""
