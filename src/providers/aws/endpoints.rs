//! The URL of each AWS service in each partition.

use super::access::Service;

#[derive(Clone, Copy, Default)]
pub struct EndpointVariant {
    pub is_fips: bool,
    pub is_dual_stack: bool,
}

pub fn url(
    service: Service,
    region: &str,
    EndpointVariant { is_fips, is_dual_stack }: EndpointVariant,
) -> String {
    let partition = PARTITIONS.into_iter().find(|(prefix, ..)| region.starts_with(prefix));
    let (prefix, ipv4_domain, dual_stack_domain) = partition.unwrap_or(("", "amazonaws.com", "api.aws"));
    let (name, domain) = (service.name(), if is_dual_stack { dual_stack_domain } else { ipv4_domain });
    let name = if service == Service::Pricing { "api.pricing" } else { name };
    let host = match (is_fips, is_dual_stack) {
        // GovCloud's ordinary endpoints meet FIPS.
        (true, false) if region.starts_with("us-gov-") => name.into(),
        (true, false) if service == Service::Eks && prefix.is_empty() => format!("fips.{name}"),
        (true, _) => format!("{name}-fips"),
        (false, _) => name.into(),
    };
    format!("https://{host}.{region}.{domain}")
}

/// The nearest region that serves prices. The isolated partitions and GovCloud have none.
pub fn pricing_region(region: &str) -> Option<&'static str> {
    let nearest =
        [("cn-", "cn-northwest-1"), ("ap-", "ap-south-1"), ("eu-", "eu-central-1"), ("", "us-east-1")];
    let has_none = ["us-gov-", "us-iso", "eu-iso", "eusc-"].iter().any(|prefix| region.starts_with(prefix));
    nearest.into_iter().find(|(prefix, _)| region.starts_with(prefix) && !has_none).map(|(_, region)| region)
}

/// The start of a region's name, its domain, and its dual-stack domain.
const PARTITIONS: [(&str, &str, &str); 6] = [
    ("cn-", "amazonaws.com.cn", "api.amazonwebservices.com.cn"),
    ("eusc-", "amazonaws.eu", "api.amazonwebservices.eu"),
    ("us-iso-", "c2s.ic.gov", "api.aws.ic.gov"),
    ("us-isob-", "sc2s.sgov.gov", "api.aws.scloud"),
    ("eu-isoe-", "cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"),
    ("us-isof-", "csp.hci.ic.gov", "api.aws.hci.ic.gov"),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_partition_has_its_own_domains_and_fips_hosts() {
        for (service, region, is_fips, is_dual_stack, expected) in [
            (Service::Ec2, "eu-west-1", false, false, "ec2.eu-west-1.amazonaws.com"),
            (Service::Pricing, "eu-central-1", false, false, "api.pricing.eu-central-1.amazonaws.com"),
            (Service::Ec2, "us-isob-east-1", false, false, "ec2.us-isob-east-1.sc2s.sgov.gov"),
            (Service::Eks, "cn-north-1", false, true, "eks.cn-north-1.api.amazonwebservices.com.cn"),
            (Service::AutoScaling, "us-east-1", true, false, "autoscaling-fips.us-east-1.amazonaws.com"),
            (Service::Eks, "us-east-1", true, false, "fips.eks.us-east-1.amazonaws.com"),
            (Service::Eks, "us-gov-west-1", true, false, "eks.us-gov-west-1.amazonaws.com"),
            (Service::Eks, "us-gov-west-1", true, true, "eks-fips.us-gov-west-1.api.aws"),
        ] {
            let variant = EndpointVariant { is_fips, is_dual_stack };
            assert_eq!(url(service, region, variant), format!("https://{expected}"));
        }
    }
}
