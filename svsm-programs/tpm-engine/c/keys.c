/* The public keys that TPM2_CreatePrimary would give, with no password, object slot, session or audit. */

#include "Tpm.h"

#include "engine.h"

static void derive(TPM_HANDLE hierarchy, uint8_t *template, INT32 size, TPMT_PUBLIC *public)
{
    OBJECT object = {0};
    TPMS_SENSITIVE_CREATE sensitive = {0};
    TPM2B_NAME name;
    RAND_STATE generator;

    require(TPMT_PUBLIC_Unmarshal(&object.publicArea, &template, &size, FALSE) == TPM_RC_SUCCESS && size == 0);
    PublicMarshalAndComputeName(&object.publicArea, &name);
    require(DRBG_InstantiateSeeded(&generator.drbg, &HierarchyGetPrimarySeed(hierarchy)->b, PRIMARY_OBJECT_CREATION,
                                   &name.b, &sensitive.data.b, HierarchyGetPrimarySeedCompatLevel(hierarchy))
            == TPM_RC_SUCCESS);
    object.attributes.primary = SET;
    object.attributes.epsHierarchy = hierarchy == TPM_RH_ENDORSEMENT;
    require(CryptCreateObject(&object, &sensitive, &generator) == TPM_RC_SUCCESS);
    *public = object.publicArea;
}

static uint32_t put(uint8_t *to, const TPM2B *number)
{
    memcpy(to, number->buffer, number->size);
    return number->size;
}

/* Writes the modulus, or X and then Y, and returns their size. Each hierarchy is always asked with one template. */
uint32_t engine_public_key(uint32_t hierarchy, uint8_t *template, uint32_t size, uint8_t *key)
{
    /* Finding primes is slow, so a key is kept for as long as its seed. TPM2_ChangeEPS replaces that. */
    static struct {
        TPM2B_SEED seed;
        TPMT_PUBLIC public;
    } known[2];

    require(!g_inFailureMode);
    const TPM2B_SEED *seed = HierarchyGetPrimarySeed(hierarchy);
    int slot = hierarchy == TPM_RH_ENDORSEMENT;
    TPMT_PUBLIC *public = &known[slot].public;
    if (!MemoryEqual2B(&known[slot].seed.b, &seed->b)) {
        derive(hierarchy, template, size, public);
        known[slot].seed = *seed;
    }

    if (public->type == TPM_ALG_RSA)
        return put(key, &public->unique.rsa.b);
    uint32_t x_size = put(key, &public->unique.ecc.x.b);
    return x_size + put(key + x_size, &public->unique.ecc.y.b);
}
