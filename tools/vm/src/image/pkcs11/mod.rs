//! Keys that stay in a PKCS#11 token.

mod token;
mod uri;

pub use token::Pin;
pub use uri::TokenUri;

use anyhow::{Context, Result, bail, ensure};
use cryptoki::mechanism::Mechanism;
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::{Session, UserType};
use igvm_images::OwnerKey;
use p384::NistP384;
use p384::ecdsa::{Signature, VerifyingKey};
use p384::pkcs8::AssociatedOid;
use p384::pkcs8::der::asn1::OctetStringRef;
use p384::pkcs8::der::{Decode, Encode};
use percent_encoding::percent_encode;
use sha2::{Digest, Sha384};
use token::Token;

/// A private key in a token that is logged in.
pub struct TokenKey {
    token: Token,
    private: ObjectHandle,
    public: VerifyingKey,
    /// A smart card's signature key may want the PIN for each use.
    wants_pin: bool,
}

impl TokenKey {
    /// `pin` is called if the token wants one, with a prompt for it. A PIN that is refused is not tried again.
    pub fn open(uri: &TokenUri, pin: impl Fn(&str) -> Result<Pin>) -> Result<Self> {
        let mut token = Token::find(uri)?;
        token.log_in(&pin)?;
        let private = private_key(&token, uri)?;
        let object = Object::read(&token.session, private)?;
        ensure!(object.curve == NistP384::OID.to_der()?, "{} is not a P-384 key", object.name());
        ensure!(object.signs, "the token does not let {} sign", object.name());
        let public = object.public_key(&token.session)?;
        if object.wants_pin {
            token.get_pin(&pin)?;
        }
        Ok(Self { token, private, public, wants_pin: object.wants_pin })
    }

    fn sign(&self, message: &[u8]) -> Result<Signature> {
        let session = &self.token.session;
        let pair = if self.wants_pin {
            // The login comes within the operation, which the crate allows only for one in several parts.
            session.sign_init(&Mechanism::EcdsaSha384, self.private).map_err(token::explain)?;
            self.token.present_pin(UserType::ContextSpecific)?;
            session.sign_update(message).and_then(|()| session.sign_final())
        } else {
            session.sign(&Mechanism::Ecdsa, self.private, &Sha384::digest(message))
        };
        super::signature(&pair.map_err(token::explain)?).context("cannot use the token's answer")
    }
}

impl OwnerKey for TokenKey {
    fn public(&self) -> VerifyingKey {
        self.public
    }

    fn signature(&self, message: &[u8]) -> Result<Signature, String> {
        self.sign(message).map_err(|error| format!("{error:#}"))
    }
}

fn find(session: &Session, class: ObjectClass, wanted: &[Attribute]) -> Result<Vec<ObjectHandle>> {
    session.find_objects(&[&[Attribute::Class(class)], wanted].concat()).map_err(token::explain)
}

fn private_key(token: &Token, uri: &TokenUri) -> Result<ObjectHandle> {
    let label = uri.get("object").map(|label| Attribute::Label(label.into()));
    let wanted = Vec::from_iter(label.into_iter().chain(uri.get("id").map(|id| Attribute::Id(id.into()))));
    let names = |keys: &[ObjectHandle]| {
        let names = keys.iter().map(|&key| Ok(Object::read(&token.session, key)?.name()));
        names.collect::<Result<_>>().map(token::list)
    };
    match &find(&token.session, ObjectClass::PRIVATE_KEY, &wanted)?[..] {
        [key] => Ok(*key),
        [] => {
            let all = names(&find(&token.session, ObjectClass::PRIVATE_KEY, &[])?)?;
            bail!("no private key in {} matches the URI. It has {all}", token.name)
        }
        several => bail!("several private keys in {} match the URI: {}", token.name, names(several)?),
    }
}

/// Either half of a key. What the token does not tell is empty.
#[derive(Default)]
struct Object {
    label: Vec<u8>,
    id: Vec<u8>,
    curve: Vec<u8>,
    point: Vec<u8>,
    signs: bool,
    wants_pin: bool,
}

impl Object {
    fn read(session: &Session, handle: ObjectHandle) -> Result<Self> {
        use AttributeType::{AlwaysAuthenticate, EcParams, EcPoint, Id, Label, Sign};
        let mut object = Self { signs: true, ..Self::default() };
        // Some modules give up on a list at the first attribute that the object lacks.
        for kind in [Label, Id, EcParams, EcPoint, Sign, AlwaysAuthenticate] {
            match session.get_attributes(handle, &[kind]).map_err(token::explain)?.pop() {
                Some(Attribute::Label(label)) => object.label = label,
                Some(Attribute::Id(id)) => object.id = id,
                Some(Attribute::EcParams(curve)) => object.curve = curve,
                Some(Attribute::EcPoint(point)) => object.point = point,
                Some(Attribute::Sign(signs)) => object.signs = signs,
                Some(Attribute::AlwaysAuthenticate(wants_pin)) => object.wants_pin = wants_pin,
                _ => {}
            }
        }
        Ok(object)
    }

    /// As a URI has it.
    fn name(&self) -> String {
        let id: String = self.id.iter().map(|byte| format!("%{byte:02x}")).collect();
        format!("object={};id={id}", percent_encode(&self.label, token::ESCAPED))
    }

    /// The standard wraps the point in DER, and some modules do not.
    fn point(&self) -> Option<VerifyingKey> {
        let bare = VerifyingKey::from_sec1_bytes(&self.point).ok();
        bare.or_else(|| {
            VerifyingKey::from_sec1_bytes(OctetStringRef::from_der(&self.point).ok()?.as_bytes()).ok()
        })
    }

    /// Most tokens keep it in another object, which has the same id or else the same label.
    fn public_key(&self, session: &Session) -> Result<VerifyingKey> {
        if let Some(key) = self.point() {
            return Ok(key);
        }
        let both = [Attribute::Id(self.id.clone()), Attribute::Label(self.label.clone())];
        let one = if self.id.is_empty() { &both[1..] } else { &both[..1] };
        for wanted in [&both[..], one] {
            let mut keys = Vec::new();
            for handle in find(session, ObjectClass::PUBLIC_KEY, wanted)? {
                keys.extend(Self::read(session, handle)?.point());
            }
            keys.dedup();
            ensure!(keys.len() < 2, "several public keys go with {}: give each pair its own id", self.name());
            if let Some(key) = keys.pop() {
                return Ok(key);
            }
        }
        bail!("the token has no public key for {}: store one with the same id", self.name())
    }
}
