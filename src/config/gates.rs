//! `--feature-gates`.

use std::collections::BTreeMap;

use super::{Refusal, syntax::invalid};

const ERROR_CODE: &str = "MutableCSINodeAllocatableCount";
const RELEASE_ON_EXIT: &str = "ReleaseLeaderElectionOnExit";

/// Gates that the Go sidecar accepts only because it links the API server's library.
const INHERITED: &str = "\
    AllAlpha AllBeta APIResponseCompression APIServerIdentity APIServerTracing \
    APIServingWithRoutine AggregatedDiscoveryRemoveBetaType AllowParsingUserUIDFromCertAuth \
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AuthorizeWithSelectors \
    BtreeWatchCache CBORServingAndStorage ComponentFlagz ComponentStatusz \
    ConcurrentWatchObjectDecode ConsistentListFromCache ConstrainedImpersonation \
    CoordinatedLeaderElection DeclarativeValidation DeclarativeValidationBeta \
    DeclarativeValidationTakeover DetectCacheInconsistency KMSv1 ListFromCacheSnapshot \
    ManifestBasedAdmissionControlConfig MutatingAdmissionPolicy NativeHistograms OpenAPIEnums \
    RemoteRequestHeaderUID ResilientWatchCacheInitialization RetryGenerateName \
    SeparateCacheWatchRPC ShardedListAndWatch SizeBasedListCostEstimate StorageVersionAPI \
    StorageVersionHash StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf \
    StructuredAuthenticationConfiguration StructuredAuthenticationConfigurationEgressSelector \
    StructuredAuthenticationConfigurationJWKSMetrics TokenRequestServiceAccountUIDValidation \
    UnauthenticatedHTTP2DOSMitigation UnknownVersionInteroperabilityProxy \
    WatchCacheInitializationPostStartHook WatchList";

/// Checks every name, and says whether `errorCode` is to be written.
pub(super) fn write_error_code(
    gates: &BTreeMap<String, bool>,
    warnings: &mut Vec<String>,
) -> Result<bool, Refusal> {
    for (name, on) in gates {
        let reason = match (name.as_str(), on) {
            (ERROR_CODE, _) | (RELEASE_ON_EXIT, true) => continue,
            (RELEASE_ON_EXIT, false) => "a clean exit always releases the Lease",
            _ if INHERITED.split(' ').any(|known| known == name) => "nothing depends on it",
            _ => return Err(invalid("feature-gates", name, "there is no such gate")),
        };
        warnings.push(format!("The feature gate {name} has no effect: {reason}"));
    }
    Ok(gates.get(ERROR_CODE).copied().unwrap_or(true))
}
