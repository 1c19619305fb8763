"""Number formats and hardware back ends. Private torch calls stand only here."""
