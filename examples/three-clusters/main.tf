# argotether exec --all --config argotether.toml -- terraform apply

terraform {
  required_providers {
    argocd = {
      source  = "argoproj-labs/argocd"
      version = "~> 7.16"
    }
  }
}

# Set by `exec --all`. Ephemeral (Terraform 1.10), as ports and tokens differ between a plan and its apply.
variable "argotether" {
  type      = map(object({ server_addr = string, auth_token = string }))
  sensitive = true
  ephemeral = true
}

provider "argocd" {
  alias       = "dev"
  server_addr = var.argotether["dev"].server_addr
  auth_token  = var.argotether["dev"].auth_token
}

resource "argocd_project" "dev" {
  provider = argocd.dev

  metadata {
    name      = "shop-dev"
    namespace = "argocd"
  }

  spec {
    source_repos = ["https://git.example.com/shop/*"]

    destination {
      server    = "https://kubernetes.default.svc"
      namespace = "shop"
    }
  }
}

provider "argocd" {
  alias       = "staging"
  server_addr = var.argotether["staging"].server_addr
  auth_token  = var.argotether["staging"].auth_token
}

resource "argocd_project" "staging" {
  provider = argocd.staging

  metadata {
    name      = "shop-staging"
    namespace = "argocd"
  }

  spec {
    source_repos = ["https://git.example.com/shop/*"]

    destination {
      server    = "https://kubernetes.default.svc"
      namespace = "shop"
    }
  }
}

provider "argocd" {
  alias       = "prod"
  server_addr = var.argotether["prod"].server_addr
  auth_token  = var.argotether["prod"].auth_token
}

resource "argocd_project" "prod" {
  provider = argocd.prod

  metadata {
    name      = "shop-prod"
    namespace = "argocd"
  }

  spec {
    source_repos = ["https://git.example.com/shop/*"]

    destination {
      server    = "https://kubernetes.default.svc"
      namespace = "shop"
    }
  }
}
