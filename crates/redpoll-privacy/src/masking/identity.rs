//! The Ed25519 key with which a site signs its tickets, and a study's lead the apps that it ships.

use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::bytes::ByteArray;

/// The key by which others know a site.
pub type PublicKey = ByteArray<32>;

/// A site's own key.
pub struct SigningKey(Ed25519KeyPair);

impl SigningKey {
    /// The key that 32 secret bytes stand for.
    pub fn new(secret: &ByteArray<32>) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(&secret.0).expect("any 32 bytes are a seed"))
    }

    /// What goes into other sites' `peers.txt`.
    pub fn public(&self) -> PublicKey {
        ByteArray(self.0.public_key().as_ref().try_into().expect("a public key has 32 bytes"))
    }

    /// The signature of `message`, which must be a hash that is made for one purpose alone.
    pub fn sign(&self, message: &[u8]) -> ByteArray<64> {
        ByteArray(self.0.sign(message).as_ref().try_into().expect("a signature has 64 bytes"))
    }
}

/// Whether `signature` is that of `message` by `signer`.
pub fn is_signed(signer: &PublicKey, message: &[u8], signature: &ByteArray<64>) -> bool {
    UnparsedPublicKey::new(&ED25519, signer).verify(message, &signature.0).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn signatures_are_those_of_rfc_8032() {
        // Section 7.1, test 2.
        let secret =
            hex::decode("4ccd089b28ff96da9db6c346ec114e0f5b8a319f35aba624da8cf6ed4fb8a6fb");
        let key = SigningKey::new(&ByteArray(secret.unwrap().try_into().unwrap()));
        let (public, signature) = (key.public(), key.sign(&[0x72]));
        assert_eq!(
            public.to_hex(),
            "3d4017c3e843895a92b70aa74d1b7ebc9c982ccf2ec4968cc0cd55f12af4660c"
        );
        assert_eq!(
            signature.to_hex(),
            "92a009a9f0d4cab8720e820b5f642540a2b27b5416503f8fb3762223ebdb69da\
             085ac1e43e15996e458f3613d0f11d8c387b2eaeb4302aeeb00d291612bb0c00"
        );
        assert!(
            is_signed(&public, &[0x72], &signature) && !is_signed(&public, &[0x73], &signature)
        );
    }
}
